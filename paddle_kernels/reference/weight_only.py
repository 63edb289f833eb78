"""The product with a quantised weight."""

import math
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .._runtime import tiles
from .._runtime.amp import as_dtype
from .common import widener


def exact_weight(weight: Any) -> NDArray[Any]:
    """A `QuantizedWeight`'s values, in float64."""
    rows = np.arange(weight.shape[0])
    groups = rows // (weight.group_size or max(len(rows), 1))
    codes = tiles.unpack(weight.codes.numpy(), weight.shape, weight.bits).astype(float)
    zeros = 2 ** (weight.bits - 1) if weight.zeros is None else weight.zeros.numpy()[groups]
    values = (codes - zeros) * as_dtype(weight.scales, paddle.float32).numpy()[groups]
    return values if weight.order is None else values[np.argsort(weight.order.numpy())]


def activated(sums: Tensor, activation: str | None) -> Tensor:
    if activation == "relu":
        return sums * (sums > 0).astype(sums.dtype)
    if activation == "gelu":
        return sums * (1 + (sums / math.sqrt(2)).erf()) / 2
    return sums * paddle.nn.functional.sigmoid(sums) if activation == "silu" else sums


def weight_only_linear_ref(
    x: Tensor, weight: Any, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    wide = widener(x)
    sums = paddle.matmul(wide(x), wide(paddle.to_tensor(exact_weight(weight), place=x.place)))
    sums = sums if bias is None else sums + wide(bias)
    return as_dtype(activated(sums, activation), x.dtype)
