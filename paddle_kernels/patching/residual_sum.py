"""A residual stream whose last addition is put off, so that the next norm can do it."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype


@dataclass
class ResidualSum:
    """Stands for `base + pending`. A block can add to it and pass it to a norm, and no more."""

    base: Tensor
    pending: Tensor | None = None
    in_fp32: bool = False

    @property
    def stop_gradient(self) -> bool:
        return all(term is None or term.stop_gradient for term in (self.base, self.pending))

    def __add__(self, branch: Tensor) -> "ResidualSum":
        return ResidualSum(self.value(), branch, self.in_fp32)

    def settle(self, total: Tensor) -> None:
        self.base, self.pending = total, None

    def value(self) -> Tensor:
        if self.pending is not None:
            terms = self.base, self.pending
            is_wide = self.in_fp32 or self.base.dtype != self.pending.dtype
            base, pending = (as_dtype(t, paddle.float32) for t in terms) if is_wide else terms
            self.settle(base + pending)
        return self.base
