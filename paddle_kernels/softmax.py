"""Scale, mask and softmax in one pass."""

from numbers import Real

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._arguments import require_tensors
from ._autograd import as_dtype, needs_gradient, restore, save
from ._extensions import require
from ._registered import run_operator, runs_directly

_kernels = require("fused_softmax")


class _Softmax(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, x: Tensor, mask: dict[str, Tensor | None], scale: float, causal: bool
    ) -> Tensor:
        """The mask comes in a dict, or PyLayer would want a gradient for it."""
        y = _kernels.forward(x, mask["mask"], scale, causal)
        ctx.options = scale, causal
        save(ctx, [x], y, keeps_inputs=False)
        return y

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor | None) -> Tensor:
        (y,) = restore(ctx)
        dy = paddle.zeros_like(y) if dy is None else as_dtype(dy, y.dtype)
        return _kernels.backward(dy, y, *ctx.options)


def scaled_masked_softmax(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """softmax(scale * x) over the last axis, under a mask that broadcasts to x.

    A bool or uint8 mask hides where it is true, and a float mask is added after scaling. A row
    with nothing left is zero.
    """
    return _softmax("scaled_masked_softmax", x, mask, scale, False)


def scaled_causal_softmax(x: Tensor, scale: float = 1.0) -> Tensor:
    """softmax(scale * x) of (..., queries, keys), where the last query sees up to the last key."""
    return _softmax("scaled_causal_softmax", x, None, scale, True)


def _is_learned(mask: Tensor) -> bool:
    # Not `needs_gradient`: Paddle 2.6 says that gradients are off whenever it traces a graph.
    return not mask.stop_gradient and not runs_directly(mask) and paddle.is_floating_point(mask)


@paddle.jit.not_to_static
def _softmax(op: str, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    require_tensors(op, {"x": x}, {"mask": mask})
    if not isinstance(scale, Real):
        raise TypeError(f"{op}: scale must be a number, got {type(scale).__name__}")
    if mask is not None and _is_learned(mask):
        # Paddle's addition knows how to sum a learned bias's gradient over what it broadcasts to.
        scores = as_dtype(x, paddle.float32) * scale + as_dtype(mask, paddle.float32)
        return as_dtype(_softmax(op, scores, None, 1.0, causal), x.dtype)
    if not paddle.in_dynamic_mode():
        inputs, attributes = (
            {"x": x, "mask@OPTIONAL": mask},
            {"scale": float(scale), "causal": causal},
        )
        return run_operator("paddle_kernels_softmax", inputs, attributes, ["y"])[0]
    if needs_gradient([x]):
        return _Softmax.apply(x, {"mask": mask}, scale, causal)
    return _kernels.forward(x, mask, scale, causal)
