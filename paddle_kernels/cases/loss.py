"""Cross-entropy, alone and with the head."""

import numpy as np

from ..reference.loss import cross_entropy_ref, linear_cross_entropy_ref
from .case import Arguments, Case, Choices, exported


def _criterion(choose: Choices, tokens: tuple[int, ...], vocabulary: int) -> Arguments:
    ignored, rng = choose.among(-100, 0, 1 << 20), choose.rng
    is_ignored = rng.random(tokens) < choose.among(0.25, 0, 0.9)
    labels = np.where(is_ignored, ignored, rng.integers(0, max(vocabulary, 1), tokens))
    return {
        "labels": choose.indices(
            labels.reshape(choose.among(tokens, (*tokens, 1))), optional=False
        ),
        "ignore_index": ignored,
        "reduction": choose.among("none", "mean", "sum"),
        "label_smoothing": choose.among(0.1, 0.0),
        "softcap": choose.among(None, None, 1.5),
        "z_loss": choose.among(0.01, 0.0),
    }


def _tokens(choose: Choices) -> tuple[int, ...]:
    batch, _, length = choose.shape
    return choose.among((batch, length), (length,), (batch, 2, length % 9 + 1))


def _alone(choose: Choices) -> Arguments:
    tokens, vocabulary = _tokens(choose), choose.shape[1]
    return {"logits": choose.activation(*tokens, vocabulary)} | _criterion(
        choose, tokens, vocabulary
    )


def _with_head(choose: Choices) -> Arguments:
    tokens, vocabulary, hidden = _tokens(choose), choose.shape[1], choose.among(16, 5, 136)
    transposes, rng = choose.among(False, True), choose.rng
    weight = rng.standard_normal((hidden, vocabulary)) / hidden**0.5
    return {
        "x": choose.activation(*tokens, hidden),
        "weight": choose.parameter(weight.T if transposes else weight),
        "bias": choose.parameter(rng.standard_normal(vocabulary), optional=True),
        "transpose_y": transposes,
        "chunk_bytes": 4 * vocabulary * choose.among(32, 1000, 3),
        **_criterion(choose, tokens, vocabulary),
    }


CASES = [
    Case("cross_entropy", ["loss"], exported("cross_entropy"), cross_entropy_ref, _alone),
    Case(
        "linear_cross_entropy",
        ["loss"],
        exported("linear_cross_entropy"),
        linear_cross_entropy_ref,
        _with_head,
        roundings=6,
        uses_paddles_kernels=True,
    ),
]
