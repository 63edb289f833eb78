"""PaddleNLP's fast_ln: LayerNorm and RMSNorm over the last axis, of any width."""

from paddle import Tensor

from paddle_kernels._runtime.arguments import public
from paddle_kernels._runtime.loading import open_library
from paddle_kernels._runtime.operator import KernelOperator

_native = open_library(__name__, __file__)
_fast_ln = KernelOperator(__name__, "fast_ln")
_fast_rms_norm = KernelOperator(__name__, "fast_rms_norm")


@public
def fast_ln(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then mean and invvar, fp32 of shape x.shape[:-1]."""
    return _fast_ln(x, scale, bias, epsilon)


@public
def fast_rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y in scale's dtype, then invvar, fp32 of shape [rows]."""
    return _fast_rms_norm(x, scale, epsilon)
