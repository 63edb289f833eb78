"""Attention from its whole matrix of scores. Dropout here is Paddle's, not the kernels' stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .attention import flashmask_keeps, heads_first
from .common import kept_where, widener


def flash_attention_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    startend_row_indices: Tensor | None = None,
    key_lengths: Tensor | None = None,
    window: Sequence[int | None] | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    lengths = [keys] * batch if key_lengths is None else key_lengths.tolist()
    bands = np.stack([_band(queries, keys, used, causal, window) for used in lengths])
    visible = paddle.to_tensor(bands[:, None])
    if startend_row_indices is not None:
        visible = visible & flashmask_keeps(q, causal, startend_row_indices)
    out, lse = _attend(q, k, v, visible, **options)
    return (out, lse) if return_lse else out


def flash_attention_varlen_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    key_lengths: Tensor | None = None,
    window: Sequence[int | None] | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    rows, columns = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    lengths = np.diff(columns) if key_lengths is None else key_lengths.tolist()
    visible = np.zeros((q.shape[0], k.shape[0]), bool)
    for i, used in enumerate(lengths):
        own = visible[rows[i] : rows[i + 1], columns[i] : columns[i + 1]]
        own[...] = _band(len(own), own.shape[1], used, causal, window)
    q, k, v = (tensor.unsqueeze(0) for tensor in (q, k, v))
    out, lse = _attend(q, k, v, paddle.to_tensor(visible[None, None]), **options)
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _band(
    queries: int, keys: int, used: int, causal: bool, window: Sequence[int | None] | None
) -> Any:
    left, right = (
        np.inf if side in (None, -1) else float(side or 0) for side in window or (-1, -1)
    )
    ahead = np.arange(keys) - np.arange(used - queries, used)[:, None]
    return (np.arange(keys) < used) & (ahead >= -left) & (ahead <= (0 if causal else right))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    wide, heads = widener(q), q.shape[2]
    is_used = visible.any(2).unsqueeze(3)
    keys, values = (kept_where(is_used, heads_first(wide(t), heads)) for t in (k, v))
    scores = paddle.matmul(heads_first(wide(q), heads), keys, False, True)
    scores = scores * wide(paddle.to_tensor(scale or q.shape[3] ** -0.5, "float64"))
    if softcap:
        scores = softcap * paddle.tanh(scores / softcap)
    if mask is not None and paddle.is_floating_point(mask):
        scores, visible = scores + wide(mask), visible & ~(wide(mask) <= -(2.0**24))
    elif mask is not None:
        visible = visible & as_dtype(mask, paddle.bool)

    def or_else(condition: Tensor, tensor: Tensor, filler: float) -> Tensor:
        return paddle.where(
            condition.expand(tensor.shape), tensor, paddle.full_like(tensor, filler)
        )

    sees, scores = visible.any(3, keepdim=True), or_else(visible, scores, -np.inf)
    peaks = kept_where(sees, scores.detach().max(3, keepdim=True))
    weights = (scores - peaks).exp()
    totals = or_else(sees, weights.sum(3, keepdim=True), 1)
    weights = weights / totals
    if dropout:
        weights = paddle.nn.functional.dropout(weights, dropout)
    out = as_dtype(paddle.matmul(weights, values).transpose([0, 2, 1, 3]), q.dtype)
    return out, or_else(sees, peaks + totals.log(), -np.inf).squeeze(3)
