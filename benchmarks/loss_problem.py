"""What both processes of the `loss` family share: the inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CHECKED_ROWS = 64  # Of each gradient, evenly spaced.
IGNORED = -100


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
