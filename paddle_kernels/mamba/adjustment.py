"""The optional bias and RMSNorm between a Mamba projection and the scan, with their backward."""

from paddle import Tensor

from .._runtime.amp import as_dtype
from .._runtime.loading import require
from .layout import SWAP_LAST


class Adjustment:
    """Turns channel-last (batch, features, length) into the scan's delta, B or C.

    With `pairs`, features are real and imaginary parts in turn, which the scan wants side by side
    along the length instead.
    """

    def __init__(
        self, bias: Tensor | None, rms_weight: Tensor | None, epsilon: float, pairs: bool = False
    ) -> None:
        self.bias, self.rms_weight, self.epsilon, self.pairs = bias, rms_weight, epsilon, pairs

    def forward(self, projected: Tensor) -> Tensor:
        rows = projected.transpose(SWAP_LAST)
        if self.bias is not None:
            rows = rows + self.bias
        if self.rms_weight is not None:
            self.unnormalized = rows
            norm = require("fused_ln").fused_rms_norm
            rows, self.invvar = norm(rows, self.rms_weight, self.epsilon)
        if self.pairs:
            return rows.reshape([0, 0, -1, 2]).transpose([0, 2, 1, 3]).flatten(2)
        return rows.transpose(SWAP_LAST)

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """After `forward`: the gradients of its input, of the bias and of the norm's weight."""
        if self.pairs:
            rows = gradient.reshape([0, 0, -1, 2]).transpose([0, 2, 1, 3]).flatten(2)
        else:
            rows = gradient.transpose(SWAP_LAST)
        dbias = dweight = None
        if self.rms_weight is not None:
            rows, dweight = require("fused_ln").fused_rms_norm_grad_func(
                self.unnormalized, self.rms_weight, self.invvar, rows, self.epsilon
            )
        if self.bias is not None:
            dbias = as_dtype(rows.sum([0, 1]), self.bias.dtype)
        return rows.transpose(SWAP_LAST), dbias, dweight
