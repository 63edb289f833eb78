"""PaddleNLP's fast_ln: LayerNorm and RMSNorm over the last axis, of any width."""

from paddle import Tensor

from paddle_kernels._extensions import open_library
from paddle_kernels._registered import run_operator, runs_directly

_native = open_library(__name__, __file__)


def fast_ln(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then mean and invvar, fp32 of shape x.shape[:-1]."""
    if runs_directly(x, scale, bias):
        return _native.fast_ln(x, scale, bias, epsilon)
    inputs = {"x": x, "scale": scale, "bias": bias}
    return run_operator("fast_ln", inputs, {"epsilon": float(epsilon)}, ("y", "mean", "invvar"))


def fast_rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then invvar, fp32 of shape [rows]."""
    if runs_directly(x, scale):
        return _native.fast_rms_norm(x, scale, None, epsilon)
    inputs = {"x": x, "scale": scale}
    return run_operator("fast_rms_norm", inputs, {"epsilon": float(epsilon)}, ("y", "invvar"))
