"""The softmax and the rotary embedding in plain Paddle, as in `reference`."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ._autograd import as_dtype
from .reference import _widener


def scaled_masked_softmax_ref(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    widen = _widener(x)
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


def rotary_embedding_ref(t: Tensor | Sequence[Tensor], freqs: Tensor, **options: Any) -> Any:
    angles = _widener(t[0] if isinstance(t, tuple | list) else t)(freqs)
    return rotary_embedding_cached_ref(t, angles.cos(), angles.sin(), **options)


def rotary_embedding_cached_ref(
    t: Tensor | Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str = "sbhd",
    interleaved: bool = False,
    position_ids: Tensor | None = None,
    transpose_output: bool = False,
) -> Any:
    rotary = cos.shape[-1]

    def rotate(t: Tensor) -> Tensor:
        widen, length = _widener(t), t.shape[layout.index("s")]
        ids = paddle.arange(length) if position_ids is None else position_ids

        def for_tokens(table: Tensor) -> Tensor:
            rows = widen(table).reshape([-1, rotary]).index_select(ids.flatten())
            rows = rows.reshape([-1, length, 1, rotary])
            return rows if layout == "bshd" else rows.transpose([1, 0, 2, 3])

        turned, rest = widen(t)[..., :rotary], widen(t)[..., rotary:]
        if interleaved:
            quarter_turn = paddle.stack([-turned[..., 1::2], turned[..., ::2]], 4).flatten(3)
        else:
            earlier, later = turned.chunk(2, 3)
            quarter_turn = paddle.concat([-later, earlier], 3)
        y = turned * for_tokens(cos) + quarter_turn * for_tokens(sin)
        return as_dtype(paddle.concat([y, rest], 3) if rotary < t.shape[3] else y, t.dtype)

    return tuple(map(rotate, t)) if isinstance(t, tuple | list) else rotate(t)
