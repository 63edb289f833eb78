"""Attention, and the three backward operators of paddle_bwd_ops without dropout."""

from typing import Any

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import kept_where, widener


def heads_first(tensor: Tensor, heads: int) -> Tensor:
    return _repeated(tensor.transpose([0, 2, 1, 3]), heads)


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    """Gives each query head the one that it shares."""
    return tensor.index_select(paddle.arange(heads) // (heads // tensor.shape[1]), axis=1)


def flashmask_keeps(q: Tensor, causal: bool, bounds: Tensor) -> Tensor:
    """Whether a FlashMask lets each query see each key. The causal rule comes on top."""
    i = paddle.arange(q.shape[1]).unsqueeze(1)
    s = _repeated(bounds.astype("int64"), q.shape[2]).unsqueeze(2).unbind(4)
    if len(s) == 1:
        return i < s[0]
    if len(s) == 2 and not causal:
        return (i < s[0]) & (i >= s[1])
    first, *others = ((i < a) | (i >= b) for a, b in zip(s[::2], s[1::2], strict=True))
    return first & others[0] if others else first


def visible_keys(q: Tensor, k: Tensor, causal: bool, bounds: Tensor | None = None) -> Tensor:
    """Whether each query sees each key, under the causal rule and a FlashMask."""
    visible = paddle.arange(q.shape[1]).unsqueeze(1) >= paddle.arange(k.shape[1]) * int(causal)
    return visible if bounds is None else visible & flashmask_keeps(q, causal, bounds)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    wide, heads = widener(q), q.shape[2]
    products = paddle.matmul(heads_first(wide(q), heads), heads_first(wide(k), heads), False, True)
    scores = products / wide(paddle.to_tensor(q.shape[3], "float64")).sqrt()
    return scores if mask is None else scores + wide(mask)


def attention_ref(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, mask: Tensor | None = None
) -> list[Tensor]:
    """The output and the log-sum-exp, which is infinite for a query that sees no key."""
    weights = kept_where(visible, _scores(q, k, mask).exp())
    totals = weights.sum(3, keepdim=True)
    lse = paddle.where(totals == 0, paddle.full_like(totals, float("inf")), totals.log())
    out = paddle.matmul(weights * (-lse).exp(), heads_first(widener(q)(v), q.shape[2]))
    return [out.transpose([0, 2, 1, 3]), lse.squeeze(3)]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    out_grad: Tensor,
    causal: bool,
    attn_mask: Tensor | None = None,
    bounds: Tensor | None = None,
    **unused: Any,
) -> list[Tensor]:
    wide, (batch, _, heads, size) = widener(q), q.shape
    queries, keys, values, outs, douts = (
        heads_first(wide(t), heads) for t in (q, k, v, out, out_grad)
    )
    weights = (_scores(q, k, attn_mask) - wide(softmax_lse).unsqueeze(3)).exp()
    weights = kept_where(visible_keys(q, k, causal, bounds), weights)
    dweights = paddle.matmul(douts, values, False, True) - (douts * outs).sum(3, keepdim=True)
    dscores = weights * dweights / wide(paddle.to_tensor(size, "float64")).sqrt()

    def like(model: Tensor, gradient: Tensor) -> Tensor:
        shared = gradient.reshape([batch, model.shape[2], -1, model.shape[1], size]).sum(2)
        return as_dtype(shared.transpose([0, 2, 1, 3]), model.dtype)

    return [
        like(q, paddle.matmul(dscores, keys)),
        like(k, paddle.matmul(dscores, queries, True)),
        like(v, paddle.matmul(weights, douts, True)),
    ]


def flash_attn_bwd_ref(**arguments: Any) -> list[Tensor]:
    return _backward(**arguments)


def flashmask_attn_bwd_ref(startend_row_indices: Tensor, **arguments: Any) -> list[Tensor]:
    return _backward(**arguments, bounds=startend_row_indices)


def flash_attn_with_sparse_mask_bwd_ref(
    attn_mask_start_row_indices: Tensor, **arguments: Any
) -> list[Tensor]:
    return _backward(**arguments, bounds=attn_mask_start_row_indices.unsqueeze(3))
