"""Matrix products over the channels of (batch, channel, step) tensors, without layout copies.

Paddle's matmul copies any view that is not contiguous, so these hand it each tensor as it lies in
memory and let its transpose flags do the rest.
"""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .layout import SWAP_LAST, is_channel_last


def _as_stored(tensor: Tensor) -> tuple[Tensor, bool]:
    last = is_channel_last(tensor)
    return (tensor.transpose(SWAP_LAST) if last else tensor), last


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    inputs_first: bool  # (inputs, outputs), as in paddle.nn.Linear; else (outputs, inputs).

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[0 if self.inputs_first else 1])

    def apply(self, x: Tensor, channel_last: bool = True) -> Tensor:
        stored, x_last = _as_stored(x)
        if channel_last:
            product = paddle.matmul(stored, self.weight, not x_last, not self.inputs_first)
            return product.transpose(SWAP_LAST)
        return paddle.matmul(self.weight, stored, self.inputs_first, x_last)

    def input_gradient(self, dy: Tensor, channel_last: bool = True) -> Tensor:
        return Projection(self.weight, not self.inputs_first).apply(dy, channel_last)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        operands = (x, dy) if self.inputs_first else (dy, x)
        (left, left_last), (right, right_last) = map(_as_stored, operands)
        if left_last and right_last:
            return paddle.matmul(left.flatten(0, 1), right.flatten(0, 1), True, False)
        per_row = paddle.matmul(left, right, left_last, not right_last)
        return as_dtype(per_row.sum(0), self.weight.dtype)


def add(a: Tensor, b: Tensor) -> Tensor:
    """The sum of two tensors in one layout, in that layout."""
    if not is_channel_last(a):
        return a + b
    return (a.transpose(SWAP_LAST) + b.transpose(SWAP_LAST)).transpose(SWAP_LAST)
