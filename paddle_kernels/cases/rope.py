"""The rotary embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor

from ..reference.rope import rotary_embedding_cached_ref, rotary_embedding_ref
from .case import Arguments, Case, Choices, Operand, Role, exported


def _rotation(choose: Choices, tables: tuple[str, ...]) -> Arguments:
    (batch, heads, length), rng = choose.shape, choose.rng
    features, rotary = choose.among((16, 8), (64, 64), (128, 128), (7, 2), (80, 20), (10, 6))
    layout, positions = choose.among("sbhd", "bshd"), length + choose.among(0, 5)
    tokens = (length, batch) if layout == "sbhd" else (batch, length)
    shape = choose.among((positions, rotary), (positions, 1, 1, rotary))
    dtype, ids = (
        choose.among("float32", choose.dtype),
        choose.among(None, (length,), (batch, length)),
    )
    return {
        "t": choose.activation(*tokens, heads, features),
        "k": choose.activation(*tokens, choose.among(heads, 1), features, optional=True),
        **{name: Operand(rng.uniform(-2, 2, shape), dtype, Role.CONSTANT) for name in tables},
        "layout": layout,
        "interleaved": choose.among(False, True),
        "position_ids": ids and choose.indices(rng.integers(0, max(positions, 1), ids)),
        "transpose_output": choose.among(False, True),
    }


def _on_pair(function: Callable[..., Any], t: Tensor, k: Tensor | None, **others: Any) -> Any:
    return function(t if k is None else (t, k), **others)


CASES = [
    Case(
        name,
        ["fused_rope"],
        partial(_on_pair, exported(name)),
        partial(_on_pair, reference),
        partial(_rotation, tables=tables),
    )
    for name, reference, tables in (
        ("rotary_embedding", rotary_embedding_ref, ("freqs",)),
        ("rotary_embedding_cached", rotary_embedding_cached_ref, ("cos", "sin")),
    )
]
