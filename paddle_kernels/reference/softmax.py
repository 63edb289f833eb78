"""The scaled softmax."""

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener


def scaled_masked_softmax_ref(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    widen = widener(x)
    scores = widen(x) * widen(paddle.to_tensor(scale, "float64", x.place))
    nothing = paddle.full_like(scores, float("-inf"))
    if mask is not None and paddle.is_floating_point(mask):
        scores = scores + widen(mask)
    elif mask is not None:
        scores = paddle.where(mask.astype("bool").expand(x.shape), nothing, scores)
    empty = (scores == nothing).all(-1, keepdim=True).expand(x.shape)
    zeros = paddle.zeros_like(scores)
    scores = paddle.where(empty, zeros, scores)
    weights = (scores - scores.max(-1, keepdim=True).detach()).exp()
    return as_dtype(paddle.where(empty, zeros, weights / weights.sum(-1, keepdim=True)), x.dtype)


def scaled_causal_softmax_ref(x: Tensor, scale: float = 1.0) -> Tensor:
    queries, keys = x.shape[-2:]
    last_seen = paddle.arange(keys - queries, keys).unsqueeze(1)
    return scaled_masked_softmax_ref(x, paddle.arange(keys) > last_seen, scale)
