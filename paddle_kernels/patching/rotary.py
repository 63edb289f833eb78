"""Gives an attention layer's own code our rotary embedding."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

from .call import Call
from .stock import is_servable, owner_of, replaced_among

_REPLACED = "apply_rotary_pos_emb"
SWAP_HEADS = [0, 2, 1, 3]


def obstacle(attention: Layer) -> str | None:
    calls_it = _REPLACED in owner_of(attention).forward.__code__.co_names
    if not calls_it or not vars(attention.config).get("rope", True):
        return "it has no rotary embedding"
    return replaced_among(attention, _REPLACED, "rotate_half")


def apply(call: Call) -> None:
    if is_servable(call.input):
        apply_in_graph(call)
        call.attributes["use_fused_rope"] = False  # Or it would call Paddle's.


def apply_in_graph(call: Call) -> None:
    call.names[_REPLACED] = _FORMS.get(call.kind, _rotate)


@paddle.jit.not_to_static
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> Any:
    if position_ids is not None:
        # The models index their table, so a negative id counts from its end.
        sizes = (
            cos.shape if paddle.in_dynamic_mode() else paddle.shape(cos).astype(position_ids.dtype)
        )
        from_end = position_ids + sizes[0 if cos.ndim == 2 else 1]
        position_ids = paddle.where(position_ids < 0, from_end, position_ids)
    return paddle_kernels.rotary_embedding_cached(
        (q, k), cos, sin, layout="bshd", position_ids=position_ids
    )


@paddle.jit.not_to_static
def _rotate_heads_first(q: Tensor, k: Tensor, *table: Any) -> Any:
    rotated = _rotate(q.transpose(SWAP_HEADS), k.transpose(SWAP_HEADS), *table)
    return tuple(tensor.transpose(SWAP_HEADS) for tensor in rotated)


@paddle.jit.not_to_static
def _rotate_by_token(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """The tables are (batch, length, size), so a batch is rotated as one long row."""
    tables = (cos.flatten(0, 1), sin.flatten(0, 1), None)
    if cos.shape[0] == 1:
        return _rotate_heads_first(q, k, *tables)
    given = [tensor.transpose(SWAP_HEADS) for tensor in (q, k)]
    first, second = (tensor.flatten(0, 1).unsqueeze(0) for tensor in given)
    pairs = zip(_rotate(first, second, *tables), given, strict=True)
    return tuple(row.reshape(tensor.shape).transpose(SWAP_HEADS) for row, tensor in pairs)


@paddle.jit.not_to_static
def _rotate_pairs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, ids: Tensor, _: bool) -> Any:
    """Neighbours turn together, and the cache holds the even features before the odd."""
    q, k = (t.reshape([0, 0, 0, -1, 2]).transpose([0, 1, 2, 4, 3]).flatten(3) for t in (q, k))
    return _rotate(q, k, cos, sin, ids)


_FORMS: dict[str, Any] = {
    "mistral.MistralAttention": _rotate_heads_first,
    "formers.LLamaAttention": _rotate_by_token,
    "deepseek_v2.DeepseekV2Attention": _rotate_pairs,
}
