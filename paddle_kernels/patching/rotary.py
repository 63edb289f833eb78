"""Gives an attention layer's own code our rotary embedding."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

_REPLACED = "apply_rotary_pos_emb"


def applies_to(attention: Layer) -> bool:
    calls_it = _REPLACED in type(attention).forward.__code__.co_names
    return calls_it and getattr(attention.config, "rope", True)


def forward_of(attention: Layer) -> Callable[..., Any]:
    return _with_our_rotation(type(attention).forward)


@cache
def _with_our_rotation(forward: FunctionType) -> FunctionType:
    """The same code with other globals, since its module is shared with models not patched."""
    names = forward.__globals__ | {_REPLACED: _rotate}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@paddle.jit.not_to_static
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> Any:
    return paddle_kernels.rotary_embedding_cached(
        (q, k), cos, sin, layout="bshd", position_ids=position_ids
    )
