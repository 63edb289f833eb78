"""Quantising a weight, and multiplying by it."""

from paddle import Tensor

from .._activation import epilogue_code
from .._runtime.amp import amp_dtype, as_dtype
from .._runtime.arguments import public
from .._runtime.loading import native
from .._runtime.operator import KernelOperator
from .fields import check_format
from .weight import QuantizedWeight

_linear = KernelOperator("weight_only", "weight_only_linear")


@public
def quantize_weight(
    weight: Tensor, bits: int = 4, group_size: int | None = 128, zero_point: bool = False
) -> QuantizedWeight:
    """Rounds an (inputs, outputs) weight to the nearest step of its group, on its own device."""
    check_format("quantize_weight", bits, group_size)
    tensors = native("weight_only").quantize(weight, bits, group_size or 0, zero_point)
    return QuantizedWeight((weight.shape[0], weight.shape[1]), bits, group_size, *tensors)


@public
def weight_only_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """activation(x @ weight + bias) in x's dtype, with gradients for x and the bias."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"weight_only_linear: weight must be a QuantizedWeight, got {type(weight).__name__}"
        )
    epilogue = epilogue_code("weight_only_linear", activation)
    if dtype := amp_dtype():
        x = as_dtype(x, dtype)
    return _linear(x, bias, *weight.kernel_arguments(), epilogue)[0]
