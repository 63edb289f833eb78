"""A norm layer's work, done by our norms."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

from .._runtime.amp import as_dtype
from .call import Call
from .families import NORMS
from .stock import kind_of, owner_of, replaced_among


def obstacle(layer: Layer) -> str | None:
    # Gemma's formula is in this method.
    return replaced_among(layer, "_norm") if kind_of(layer) == "gemma.GemmaRMSNorm" else None


def apply(call: Call) -> None:
    call.replacement = _forward


def _forward(layer: Layer, *arguments: Any, **keywords: Any) -> Tensor:
    (x,) = (*arguments, *keywords.values())  # Each class has its own name for it.
    return owner_of(layer).forward(layer, x) if x.dtype == paddle.float64 else normalize(layer, x)


@paddle.jit.not_to_static
def normalize(layer: Layer, x: Tensor, **options: Any) -> Any:
    centered, offset = NORMS[kind_of(layer)]
    if not centered:
        epsilon = layer.variance_epsilon
        return paddle_kernels.rms_norm(x, layer.weight, epsilon, weight_offset=offset, **options)
    # Paddle's LayerNorm gives its input's dtype, and AMP leaves its weights in fp32.
    dtype, shape = x.dtype, layer._normalized_shape
    weight, bias = as_dtype(layer.weight, dtype), as_dtype(layer.bias, dtype)
    if len(shape) == 1 and weight is not None:  # The kernel then checks the shape, in less time.
        return paddle_kernels.layer_norm(x, weight, bias, layer._epsilon, **options)
    from ..layers import layer_norm_over

    return layer_norm_over(shape, x, weight, bias, layer._epsilon, **options)
