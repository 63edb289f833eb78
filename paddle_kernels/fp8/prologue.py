"""The norm or SwiGLU that a cast can apply to its input on the way."""

from typing import NamedTuple

from paddle import Tensor

import paddle_kernels

from .._runtime.autograd import Tensors
from .._runtime.loading import native, require

_SILU = 0  # As in ops/gated/gated.h.


class Prologue(NamedTuple):
    weight: Tensor | None = None  # Of a norm, which is LayerNorm if it has a bias.
    bias: Tensor | None = None
    epsilon: float = 0.0
    weight_offset: float = 0.0
    is_gated: bool = False  # SwiGLU of the last axis's halves.

    def fuses(self, x: Tensor) -> bool:
        """A cast makes its values in x's dtype, and a norm in its weight's."""
        return self.weight is None or self.weight.dtype == getattr(x, "dtype", None)

    def applied(self, x: Tensor) -> Tensor:
        """As a kernel of its own."""
        if self.weight is None:
            return paddle_kernels.swiglu(x) if self.is_gated else x
        offset = self.weight_offset
        if self.bias is None:
            return paddle_kernels.rms_norm(x, self.weight, self.epsilon, weight_offset=offset)
        return paddle_kernels.layer_norm(
            x, self.weight, self.bias, self.epsilon, weight_offset=offset
        )

    def gradients(self, x: Tensor, statistics: Tensors, dy: Tensor) -> Tensors:
        """Of x, the weight and the bias."""
        if self.weight is None:
            dx = native("gated").gated_halves.backward(x, dy, _SILU)[0] if self.is_gated else dy
            return dx, None, None
        norms = require("fused_ln")._native
        options = self.bias is not None, self.epsilon, self.weight_offset, None, True
        dtypes = norms.dtype_of(x), norms.dtype_of(None)
        given = x, self.weight, self.bias, None, *statistics, dy, None
        return norms.norm_backward(*given, *options, *dtypes)[:3]


NO_PROLOGUE = Prologue()
