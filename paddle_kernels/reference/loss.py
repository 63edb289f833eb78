"""Cross-entropy from all the logits, on one rank."""

from typing import Any

import paddle
from paddle import Tensor

from .common import kept_where, widener


def cross_entropy_ref(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    wide, labels = widener(logits), labels.reshape([*logits.shape[:-1], 1]).astype("int64")
    counts = labels != ignore_index
    x = kept_where(counts, wide(logits))
    if softcap:
        x = softcap * paddle.tanh(x / softcap)
    peak = x.detach().max(-1, keepdim=True)
    lse = (x - peak).exp().sum(-1, keepdim=True).log() + peak
    losses = lse - kept_where(paddle.arange(x.shape[-1]) == labels, x).sum(-1, keepdim=True)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (lse - x.mean(-1, keepdim=True))
    if z_loss:
        losses = losses + z_loss * lse * lse
    losses = kept_where(counts, losses).squeeze(-1)
    if reduction == "none":
        return losses
    return losses.sum() / (max(int(counts.astype("int64").sum()), 1) if reduction == "mean" else 1)


def linear_cross_entropy_ref(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    transpose_y: bool = False,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    chunk_bytes: int = 0,
    **options: Any,
) -> Tensor:
    wide, counts = widener(x), labels.reshape([*x.shape[:-1], 1]) != ignore_index
    logits = paddle.matmul(kept_where(counts, wide(x)), wide(weight), False, transpose_y)
    logits = logits if bias is None else logits + wide(bias)
    return cross_entropy_ref(logits, labels, ignore_index=ignore_index, **options)
