"""PaddleNLP's fused_ln: LayerNorm and RMSNorm over the last axis, of any width."""

from paddle import Tensor

from paddle_kernels._runtime.arguments import public
from paddle_kernels._runtime.loading import open_library
from paddle_kernels._runtime.operator import KernelOperator

_native = open_library(__name__, __file__)
_fused_ln = KernelOperator(__name__, "fused_ln")
_fused_rms_norm = KernelOperator(__name__, "fused_rms_norm")
_fused_rms_norm_grad_func = KernelOperator(__name__, "fused_rms_norm_grad_func")


@public
def fused_ln(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then mean and invvar, fp32 of shape [rows]."""
    return _fused_ln(x, scale, bias, epsilon)


@public
def fused_rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then invvar, fp32 of shape x.shape[:-1]."""
    return _fused_rms_norm(x, scale, epsilon)


@public
def fused_rms_norm_grad_func(
    x: Tensor, scale: Tensor, invvar: Tensor, dy: Tensor, epsilon: float
) -> list[Tensor]:
    """Returns dx and d_scale, given the invvar of either RMSNorm."""
    return _fused_rms_norm_grad_func(x, scale, invvar, dy, epsilon)
