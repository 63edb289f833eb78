"""LayerNorm and RMSNorm over the last axis."""

from paddle import Tensor

from ._extensions import require

_fused_ln = require("fused_ln")


def rms_norm(x: Tensor, weight: Tensor, epsilon: float = 1e-6) -> Tensor:
    """weight * x / sqrt(mean(x^2) + epsilon), in weight's dtype."""
    return _fused_ln.fused_rms_norm(x, weight, epsilon)[0]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, in weight's dtype."""
    return _fused_ln.fused_ln(x, weight, bias, epsilon)[0]
