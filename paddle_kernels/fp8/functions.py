"""The public functions."""

from dataclasses import replace

import paddle
from paddle import Tensor

from .._runtime.arguments import public
from .._runtime.autograd import needs_gradient
from .operator import Plan, planned_linear
from .quantized import (
    FORMATS,
    SCALINGS,
    Form,
    Quantized,
    cast,
    float_dtype,
    index_among,
    times_transposed,
)


@public
def quantize(
    x: Tensor, format: str = "e4m3", scaling: str = "tensor", transpose: bool = False
) -> Quantized:
    """Scales x to the format's range and rounds it. With `transpose` it makes `.T` as well."""
    index_among("fp8.quantize", "format", format, FORMATS)
    index_among("fp8.quantize", "scaling", scaling, SCALINGS)
    if not paddle.in_dynamic_mode():
        raise NotImplementedError("fp8.quantize needs eager mode")
    plain, transposed, *_ = cast(x, Form(format, scaling), True, transpose, shows_infinities=False)
    return replace(
        plain, dtype=x.dtype, transposed=transposed and replace(transposed, dtype=x.dtype)
    )


@public
def matmul(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    out_dtype: paddle.dtype | str | None = None,
) -> Tensor:
    """a @ b + bias, by default in the dtype that `a` was made from. It reads `b.T`."""
    for name, factor in (("a", a), ("b", b)):
        if not isinstance(factor, Quantized):
            raise TypeError(f"fp8.matmul: {name} must be a Quantized, got {type(factor).__name__}")
    if b.data.ndim != 2:
        raise ValueError(f"fp8.matmul: b must have 2 axes, got shape {b.shape}")
    if needs_gradient([bias]):
        raise NotImplementedError("fp8.matmul has no gradient; use fp8.linear, or detach the bias")
    dtype = float_dtype("fp8.matmul", "out_dtype", a.dtype if out_dtype is None else out_dtype)
    return times_transposed(a, b.T, dtype, bias)


@public
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: str = "current"
) -> Tensor:
    """x @ weight + bias, with this product and the two of its gradients in FP8."""
    index_among("fp8.linear", "recipe", recipe, ("current", "blockwise"))
    return planned_linear(x, weight, bias, Plan(recipe))
