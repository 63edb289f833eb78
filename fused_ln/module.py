"""PaddleNLP's fused_ln: LayerNorm and RMSNorm over the last axis, of any width."""

from paddle import Tensor

from paddle_kernels._extensions import open_library
from paddle_kernels._registered import run_operator, runs_directly

_native = open_library(__name__, __file__)


def fused_ln(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then mean and invvar, fp32 of shape [rows]."""
    if runs_directly(x, scale, bias):
        return _native.fused_ln(x, scale, bias, epsilon)
    inputs = {"x": x, "scale": scale, "bias": bias}
    return run_operator("fused_ln", inputs, {"epsilon": float(epsilon)}, ("y", "mean", "invvar"))


def fused_rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then invvar, fp32 of shape x.shape[:-1]."""
    if runs_directly(x, scale):
        return _native.fused_rms_norm(x, scale, None, epsilon)
    inputs = {"x": x, "scale": scale}
    return run_operator("fused_rms_norm", inputs, {"epsilon": float(epsilon)}, ("y", "invvar"))


def fused_rms_norm_grad_func(
    x: Tensor, scale: Tensor, invvar: Tensor, dy: Tensor, epsilon: float
) -> list[Tensor]:
    """Returns dx and d_scale, given the invvar of either RMSNorm."""
    inputs = {"x": x, "scale": scale, "invvar": invvar, "dy": dy}
    attributes = {"epsilon": float(epsilon)}
    return run_operator("fused_rms_norm_grad_func", inputs, attributes, ("dx", "d_scale"))
