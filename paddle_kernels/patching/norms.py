"""The `forward` methods of a patched norm layer."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

from .._runtime.amp import as_dtype
from .families import NORMS, kind_of
from .residual_sum import ResidualSum


def forward(layer: Layer, *arguments: Any, **keywords: Any) -> Tensor:
    (x,) = (*arguments, *keywords.values())  # Each class has its own name for it.
    if isinstance(x, ResidualSum):
        return forward(layer, x.value()) if x.pending is None else _add_and_normalize(layer, x)
    return type(layer).forward(layer, x) if x.dtype == paddle.float64 else _normalize(layer, x)


def forward_with_residual(layer: Layer, x: Tensor | ResidualSum) -> Tensor:
    """Ours only where there is an addition to fuse."""
    if isinstance(x, ResidualSum):
        if x.pending is not None:
            return _add_and_normalize(layer, x)
        x = x.value()
    return type(layer).forward(layer, x)


def _add_and_normalize(layer: Layer, stream: ResidualSum) -> Tensor:
    y, total = _normalize(
        layer, stream.pending, residual=stream.base, residual_in_fp32=stream.in_fp32
    )
    stream.settle(total)
    return y


@paddle.jit.not_to_static
def _normalize(layer: Layer, x: Tensor, **options: Any) -> Any:
    centered, offset = NORMS[str(kind_of(layer))]
    if not centered:
        epsilon = layer.variance_epsilon
        return paddle_kernels.rms_norm(x, layer.weight, epsilon, weight_offset=offset, **options)
    from ..layers import layer_norm_over

    # Paddle's LayerNorm gives its input's dtype, and AMP leaves its weights in fp32.
    weight, bias = (as_dtype(parameter, x.dtype) for parameter in (layer.weight, layer.bias))
    return layer_norm_over(layer._normalized_shape, x, weight, bias, layer._epsilon, **options)
