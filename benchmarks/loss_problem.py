"""What both processes of the `loss` family share: the inputs and the clock."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHECKED_ROWS = 64  # Of each gradient, evenly spaced.
IGNORED = -100
_ROUNDS, _CALLS = 3, 5


class Inputs(NamedTuple):
    x: NDArray[Any]  # These two hold the bits of bfloat16.
    weight: NDArray[Any]  # (vocabulary, hidden)
    labels: dict[str, NDArray[Any]]  # By the row's variant.


def inputs(shape: Sequence[int]) -> Inputs:
    tokens, hidden, vocabulary = shape
    generator = np.random.default_rng(0)

    def normal(rows: int, deviation: float) -> NDArray[Any]:
        pool = generator.standard_normal(10_000_019, np.float32) * deviation  # A prime count.
        return np.resize((pool.view(np.uint32) >> 16).astype(np.uint16), (rows, hidden))

    labels = generator.integers(vocabulary, size=tokens)
    half = labels.copy()
    half[generator.permutation(tokens)[: tokens // 2]] = IGNORED
    return Inputs(
        normal(tokens, 1), normal(vocabulary, 0.02), {"all labels": labels, "half ignored": half}
    )


def checked_rows(gradient: Any) -> Any:
    return gradient[:: len(gradient) // _CHECKED_ROWS]


def wall_times(
    calls: Mapping[str, Callable[[], object]], synchronize: Callable[[], object]
) -> dict[str, float]:
    """Each call's time in us. Several in a row even out the clock's swings at the power limit."""

    def in_a_row(call: Callable[[], object]) -> float:
        call()
        synchronize()
        start = perf_counter()
        for _ in range(_CALLS):
            call()
        synchronize()
        return (perf_counter() - start) / _CALLS * 1e6

    rounds = [[in_a_row(call) for call in calls.values()] for _ in range(_ROUNDS)]
    return {n: round(median(t)) for n, t in zip(calls, zip(*rounds, strict=True), strict=True)}
