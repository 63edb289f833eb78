"""Finds the weights of a block's experts, and whether `moe_mlp` may stand in for those layers."""

from typing import Any

from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

from .._runtime.amp import as_dtype
from . import mlp
from .families import MLPS
from .stock import has_hooks, is_plain_linear, is_servable, is_unobserved, kind_of


def obstacle(block: Layer) -> str | None:
    forms = set()
    for expert in block.experts:
        if expert is None:
            return "its experts are spread over several ranks"
        if not is_unobserved(expert) or kind_of(expert) not in MLPS:
            return "an expert has a hook, or a forward of its own"
        if reason := mlp.obstacle(expert):
            return f"for an expert, {reason}"
        own = [*map(_form, _linears(expert))]
        if None in own:
            return "an expert's linear layer is not plain, or has a hook, a bias or float64 weights"
        forms.add((mlp.activation_of(expert), *own))
    if len(forms) != 1:
        return "its experts are not all alike"
    _, *inputs, _ = forms.pop()
    if len(set(inputs)) > 1:
        return "its experts' gate and up projections are not alike"
    return None


def mixed(block: Layer, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    each = ([*map(_weight, _linears(expert))] for expert in block.experts)
    gate, *up, down = zip(*each, strict=True)
    activation = mlp.ACTIVATIONS[mlp.activation_of(block.experts[0])]
    y = paddle_kernels.moe_mlp(x, experts, shares, gate, up[0] if up else None, down, activation)
    return as_dtype(y, x.dtype)


def _linears(expert: Layer) -> list[Any]:
    return [expert._sub_layers.get(name) for name in mlp.projections_of(expert)]


def _is_quantized(linear: Any) -> bool:
    return type(linear) is paddle_kernels.QuantizedLinear


def _weight(linear: Layer) -> Any:
    return linear.quantized_weight if _is_quantized(linear) else linear._parameters["weight"]


def _form(linear: Any) -> tuple[object, ...] | None:
    """What the experts' weights must have in common; None for a layer that must be called."""
    if _is_quantized(linear):
        is_observed = has_hooks(linear) or "forward" in vars(linear)
        if is_observed or linear.activation or linear.bias is not None:
            return None
        weight = linear.quantized_weight
        return *weight.shape, weight.scales.dtype, weight.bits, weight.group_size
    if not is_plain_linear(linear) or linear.bias is not None:
        return None
    weight = linear._parameters.get("weight")
    return (*weight.shape, weight.dtype) if is_servable(weight) else None
