"""Casts to 8-bit floats, and the linear layer made of them. They run on the host, in eager mode."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener

# The mantissa's bits, the least exponent of a normal number, and the largest number.
_FORMATS = {"e4m3": (3, -6, 448), "e5m2": (2, -14, 57344)}
_BLOCKS = {"tensor": (0, 0), "row": (1, 0), "block": (1, 128), "block2d": (128, 128)}


def _rounded(values: NDArray[Any], format: str) -> NDArray[Any]:
    bits, least, largest = _FORMATS[format]
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, least) - bits)
    return np.clip(np.rint(values / step) * step, -largest, largest)


@np.errstate(all="ignore")
def after_cast(matrix: NDArray[Any], format: str, scaling: str) -> NDArray[Any]:
    """The values that stand for it, in float64. Scaling is done in float32, as by the kernels."""
    values, scales = matrix.astype(np.float32), np.empty(matrix.shape, np.float32)
    sizes = (size or whole or 1 for size, whole in zip(_BLOCKS[scaling], matrix.shape, strict=True))
    height, width = sizes
    for top in range(0, matrix.shape[0], height):
        for first in range(0, matrix.shape[1], width):
            block = np.s_[top : top + height, first : first + width]
            amax = np.abs(values[block]).max()
            scale = (
                min(np.float32(_FORMATS[format][2]) / amax, 2.0**126) if 0 < amax < np.inf else 1
            )
            scales[block] = 2.0 ** (np.frexp(scale)[1] - 1) if "block" in scaling else scale
    return _rounded((values * scales).astype(float), format) * (1 / scales)


def _product(a: Tensor, b: Tensor, by_blocks: bool, formats: str, b_block: str) -> Tensor:
    """a @ b.T"""
    factors = []
    for factor, format, block in zip((a, b), formats.split(), ("block", b_block), strict=True):
        values = np.where(np.isinf(factor.numpy()), np.nan, factor.numpy())
        factors.append(after_cast(values, *(("e4m3", block) if by_blocks else (format, "tensor"))))
    return as_dtype(paddle.to_tensor(factors[0] @ factors[1].T, place=a.place), a.dtype)


class _Product(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, by_blocks: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.by_blocks, ctx.are_frozen = by_blocks, (x.stop_gradient, weight.stop_gradient)
        return _product(x, weight.T, by_blocks, "e4m3 e4m3", "block2d")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensor()
        gradients = (
            _product(dy, weight, ctx.by_blocks, "e5m2 e4m3", "block2d"),
            _product(x.T, dy.T, ctx.by_blocks, "e4m3 e5m2", "block"),
        )
        return tuple(None if f else g for f, g in zip(ctx.are_frozen, gradients, strict=True))


def linear_ref(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: str = "current"
) -> Tensor:
    wide = widener(x)
    y = _Product.apply(wide(x).reshape([-1, x.shape[-1]]), wide(weight), recipe == "blockwise")
    y = y.reshape([*x.shape[:-1], weight.shape[1]])
    return as_dtype(y if bias is None else y + wide(bias), x.dtype)
