"""The scaled softmax."""

import numpy as np

from ..reference.softmax import scaled_causal_softmax_ref, scaled_masked_softmax_ref
from .case import Arguments, Case, Choices, Operand, Role, exported


def _causal(choose: Choices) -> Arguments:
    batch, queries, keys = choose.shape
    leading = choose.among((batch,), (), (batch, 3))
    return {"x": choose.activation(*leading, queries, keys), "scale": choose.among(0.7, -1.0)}


def _masked(choose: Choices) -> Arguments:
    arguments, rng = _causal(choose), choose.rng
    full = arguments["x"].values.shape
    shape = [choose.among(size, 1) for size in full[choose.among(1, 0, -1) :]]
    dtype = choose.among(choose.dtype, "float32", "uint8", "bool")
    values = rng.standard_normal(shape) if "float" in dtype else rng.random(shape) < 0.3
    return arguments | {"mask": Operand(np.asarray(values), dtype, Role.CONSTANT, optional=True)}


CASES = [
    Case(name, ["fused_softmax"], exported(name), reference, arguments, roundings=3)
    for name, reference, arguments in (
        ("scaled_masked_softmax", scaled_masked_softmax_ref, _masked),
        ("scaled_causal_softmax", scaled_causal_softmax_ref, _causal),
    )
]
