"""Mixtures of experts, with stacked weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from ..reference.moe import grouped_matmul_ref, moe_mlp_ref, moe_route_ref
from .case import Arguments, Case, Choices, Operand, exported


def _tokens(choose: Choices) -> tuple[int, ...]:
    batch, _, length = choose.shape
    return choose.among((batch, length), (batch * length,), (batch, 2, length % 5 + 1))


def _weights(choose: Choices, *shape: int) -> Operand:
    values = choose.rng.standard_normal(shape) / max(shape[1], 1) ** 0.5
    # Exact in x's dtype, since the cast to it could move a sum across ReLU's corner.
    bits = {"bfloat16": 8, "float16": 11}.get(choose.dtype, 24)
    fraction, exponent = np.frexp(values)
    return choose.parameter(np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits))


def _route(choose: Choices) -> Arguments:
    tokens, count = _tokens(choose), choose.shape[1]
    groups = choose.among(None, 1, 1) and choose.divisor(count)
    top_groups = groups and choose.among((groups + 1) // 2, 1, groups)
    eligible = count // groups * top_groups if groups and top_groups else count
    return {
        "logits": choose.activation(*tokens, count),
        "bias": choose.parameter(choose.rng.normal(0, 0.1, count), optional=True),
        "k": min(choose.among(3, 1, 8, 40), eligible) if math.prod(tokens) else eligible,
        "scoring": choose.among("softmax", "sigmoid"),
        "normalize": choose.among(True, False),
        "groups": groups,
        "top_groups": top_groups,
    }


def _shares_first(route: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """The generic tests compare floats, and differentiate the first result."""

    def moe_route(**arguments: Any) -> tuple[Tensor, Tensor]:
        experts, shares = route(**arguments)
        return shares, experts.astype(shares.dtype)

    return moe_route


def _grouped(choose: Choices) -> Arguments:
    (batch, inputs, length), count = choose.shape, choose.among(4, 1, 9)
    rows, outputs = batch * length, choose.among(inputs, 5, 2 * inputs + 7, 272)
    ends = np.sort(choose.rng.integers(0, rows + 1, count))
    ends[-1] = choose.among(rows, ends[-1] or rows)
    ends[1:-1:3] = ends[:-2:3]  # Idle experts.
    return {
        "x": choose.activation(rows, inputs),
        "weights": _weights(choose, count, inputs, outputs),
        "ends": choose.indices(ends, optional=False),
        "bias": choose.parameter(choose.rng.standard_normal((count, outputs)), optional=True),
        "activation": choose.among("silu", None, "relu", "gelu"),
    }


def _mlp(choose: Choices) -> Arguments:
    tokens, hidden = _tokens(choose), choose.shape[1]
    count, k, width = choose.among(5, 1, 12), choose.among(2, 1, 7), choose.among(16, 5, 136)
    # Some are skipped, a token may have one twice, and of several the last is idle.
    experts = choose.rng.integers(-1, max(count - 1, 1), (*tokens, k))
    experts.flat[:1] = 0
    has_up = choose.among(True, False)
    return {
        "x": choose.activation(*tokens, hidden),
        "experts": choose.indices(experts, optional=False),
        "shares": choose.activation(*tokens, k),
        "gate": _weights(choose, count, hidden, width if has_up else 2 * width),
        "up": _weights(choose, count, hidden, width) if has_up else None,
        "down": _weights(choose, count, width, hidden),
        "activation": choose.among("silu", "gelu", "relu", None),
    }


CASES = [
    Case(
        "moe_route",
        ["moe"],
        _shares_first(exported("moe_route")),
        _shares_first(moe_route_ref),
        _route,
        constant_outputs=[1],
    ),
    Case(
        "grouped_matmul",
        ["moe"],
        exported("grouped_matmul"),
        grouped_matmul_ref,
        _grouped,
        roundings=4,
    ),
    Case("moe_mlp", ["moe"], exported("moe_mlp"), moe_mlp_ref, _mlp, roundings=8),
]
