"""The rotary embedding."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener


def rotary_embedding_ref(t: Tensor | Sequence[Tensor], freqs: Tensor, **options: Any) -> Any:
    angles = widener(t[0] if isinstance(t, tuple | list) else t)(freqs)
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
        widen, axis = widener(t), layout.index("s")
        length = t.shape[axis] if t.shape[axis] >= 0 else paddle.shape(t)[axis]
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
