"""Wall time, for the families whose Paddle and PyTorch processes must use one clock."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

_ROUNDS, _CALLS = 3, 5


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
