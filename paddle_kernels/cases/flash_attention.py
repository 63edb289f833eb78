"""Attention, in batch rows and in packed sequences."""

from typing import Any

import numpy as np

from ..reference.flash_attention import flash_attention_ref, flash_attention_varlen_ref
from .attention import flashmask_bounds
from .case import Arguments, Case, Choices, Operand, Role, exported

_SIZES = ((64, 64), (128, 128), (24, 8), (7, 7), (96, 96), (192, 128), (40, 136), (256, 256))


def _problem(choose: Choices, *batch: int) -> Arguments:
    _, queries, keys = choose.shape
    queries, heads = choose.among(queries, keys, 1, 3), choose.among(4, 1, 6)
    key_heads, (size, value_size) = (
        heads // choose.among(2 - heads % 2, 1, heads),
        choose.among(*_SIZES),
    )
    full = (*batch, heads, queries, keys)
    shape = [choose.among(n, 1) for n in full[choose.among(1, 0, -1) :]]
    dtype, rng = choose.among(choose.dtype, "bool", "float32", None), choose.rng
    terms = rng.random(shape) < 0.7 if dtype == "bool" else rng.standard_normal(shape)
    return {
        "q": choose.activation(*batch, queries, heads, size),
        "k": choose.activation(*batch, keys, key_heads, size),
        "v": choose.activation(*batch, keys, key_heads, value_size),
        "mask": dtype and Operand(terms, dtype, Role.CONSTANT, optional=True),
        "causal": choose.among(True, False),
        "scale": choose.among(0.15, None),
        "window": choose.among(None, (5, 2), (None, 40), (130, 0), (0, 0), None),
        "softcap": choose.among(None, None, 2.0),
        "return_lse": choose.among(True, False),
    }


def _lengths(choose: Choices, most: Any) -> Operand | None:
    lengths = choose.rng.integers(0, most + 1, (2, len(most))).max(0)
    return choose.among(choose.indices(lengths), None)


def _in_rows(choose: Choices) -> Arguments:
    batch, _, keys = choose.shape
    problem = _problem(choose, batch)
    columns = 1 if problem["causal"] else 2
    bounds = flashmask_bounds(
        choose, problem, columns * (1 if problem["window"] else choose.among(1, 2))
    )
    problem["startend_row_indices"] = choose.among(choose.indices(bounds), None)
    return problem | {"key_lengths": _lengths(choose, np.full(batch, keys))}


def _packed(choose: Choices) -> Arguments:
    problem, count = _problem(choose), choose.shape[0]
    for name in "qk":
        tokens = len(problem[name].values)
        starts = np.sort(choose.rng.integers(0, tokens + 1, count + 1))
        starts[-1] = choose.among(tokens, starts[-1])
        starts[0] = 0
        problem[f"cu_seqlens_{name}"] = choose.indices(starts, optional=False)
    return problem | {"key_lengths": _lengths(choose, np.diff(starts))}


CASES = [
    Case(
        name,
        ["flash_attention"],
        exported(name),
        reference,
        arguments,
        roundings=4,
        masks_by_multiplying=True,
    )
    for name, reference, arguments in (
        ("flash_attention", flash_attention_ref, _in_rows),
        ("flash_attention_varlen", flash_attention_varlen_ref, _packed),
    )
]
