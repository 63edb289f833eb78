"""Scale, mask and softmax in one pass."""

import paddle
from paddle import Tensor

from ._runtime.amp import WithoutAmp, as_dtype
from ._runtime.arguments import public
from ._runtime.graph import is_learned
from ._runtime.loading import require
from ._runtime.operator import KernelOperator

require("fused_softmax")
_softmax = KernelOperator("fused_softmax", "softmax")


@public
def scaled_masked_softmax(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """softmax(scale * x) over the last axis, under a mask that broadcasts to x.

    A bool or uint8 mask hides where it is true, and a float mask is added after scaling. A row
    with nothing left is zero.
    """
    if not is_learned(mask):
        return _softmax(x, mask, scale, False)[0]
    # Paddle's addition knows how to sum a learned bias's gradient over what it broadcasts to.
    with WithoutAmp():
        scores = as_dtype(x, paddle.float32) * scale + as_dtype(mask, paddle.float32)
        return as_dtype(_softmax(scores, None, 1.0, False)[0], x.dtype)


@public
def scaled_causal_softmax(x: Tensor, scale: float = 1.0) -> Tensor:
    """softmax(scale * x) of (..., queries, keys), where the last query sees up to the last key."""
    return _softmax(x, None, scale, True)[0]
