"""The linear layer in FP8."""

from ..reference.fp8 import linear_ref
from .case import Arguments, Case, Choices, exported


def _arguments(choose: Choices) -> Arguments:
    batch, inputs, length = choose.shape
    outputs = choose.among(inputs, 5, 2 * inputs + 7, 272)
    leading = choose.among((batch, length), (length,), (), (batch, 2, length % 5 + 1))
    weight = choose.rng.standard_normal((inputs, outputs)) / max(inputs, 1) ** 0.5
    return {
        "x": choose.activation(*leading, inputs),
        "weight": choose.parameter(weight),
        "bias": choose.parameter(choose.rng.standard_normal(outputs), optional=True),
        "recipe": choose.among("current", "blockwise"),
    }


CASES = [
    Case(
        "fp8.linear",
        ["fp8"],
        exported("linear", "paddle_kernels.fp8"),
        linear_ref,
        _arguments,
        sums_coarsely=True,
    )
]
