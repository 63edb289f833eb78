"""Scaled dot-product attention that never holds its scores."""

import operator
from collections.abc import Sequence

import paddle
from paddle import Tensor, _C_ops

from ._runtime.amp import amp_dtype, as_dtype
from ._runtime.arguments import public
from ._runtime.graph import is_learned
from ._runtime.loading import require_installed
from ._runtime.operator import KernelOperator

require_installed("flash_attention")
_in_rows = KernelOperator("flash_attention", "flash_attention")
_packed = KernelOperator("flash_attention", "flash_attention_varlen")
_INT32_MAX = 2**31 - 1
_SEED_RANGE = 2.0**24  # The integers that fp32 holds.


@public
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    startend_row_indices: Tensor | None = None,
    key_lengths: Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale q k^T + mask) v, for tensors of (batch, length, heads, size).

    `causal` and `window` align the last query with the last key that is used. A query that sees no
    key gives zeros. `return_lse` adds the log-sum-exp, of (batch, heads, queries).
    """
    options = _options("flash_attention", causal, scale, window, softcap, dropout)
    out, lse = _in_rows(
        *_inputs(q, k, v, mask, dropout), key_lengths, startend_row_indices, *options
    )
    return (out, lse) if return_lse else out


@public
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attention` within each of the sequences in tensors of (tokens, heads, size).

    Sequence i has the tokens from cu_seqlens[i] to cu_seqlens[i + 1]. The log-sum-exp is (heads,
    tokens).
    """
    options = _options("flash_attention_varlen", causal, scale, window, softcap, dropout)
    inputs = _inputs(q, k, v, mask, dropout)
    out, lse = _packed(*inputs, key_lengths, cu_seqlens_q, cu_seqlens_k, *options)
    return (out, lse) if return_lse else out


def _inputs(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> list[Tensor]:
    if dtype := amp_dtype():
        q, k, v = (as_dtype(tensor, dtype) for tensor in (q, k, v))
    masks = (mask, None) if is_learned(mask) else (None, mask)
    return [q, k, v, *masks, _seed(q) if dropout else None]


def _seed(q: Tensor) -> Tensor:
    """From the generator of q's device, whose state `recompute` restores."""
    if paddle.in_dynamic_mode():
        halves = _C_ops.uniform([2], paddle.float32, 0.0, _SEED_RANGE, 0, q.place)
    else:
        halves = paddle.uniform([2], "float32", 0.0, _SEED_RANGE)
    return halves.astype(paddle.int64)


def _options(
    op: str,
    causal: bool,
    scale: float | None,
    window: Sequence[int | None] | None,
    softcap: float | None,
    dropout: float,
) -> list[object]:
    if scale is not None and scale < 2.0**-126:  # The binding takes 0 for the default.
        raise ValueError(f"{op}: scale must be positive and finite, got {scale}")
    try:
        sides = (None, None) if window is None else window
        left, right = (-1 if s is None else min(operator.index(s), _INT32_MAX) for s in sides)
    except (TypeError, ValueError):
        raise TypeError(f"{op}: window must be two integers, got {window!r}") from None
    return [causal, scale or 0.0, left, right, softcap or 0.0, dropout]
