"""Compares a case with its float64 reference on any problem, however ill-conditioned."""

from dataclasses import replace

import numpy as np
import paddle

from tests.operators import cotangents_for, floats, names, results_of, states, without_constants
from tests.support import (
    TOLERANCE,
    check,
    exact_tensors,
    on_cpu,
    tensors,
    to_numpy,
    without_equal_infinities,
)


def exact_results(case, inputs, cotangents):
    with on_cpu():
        given = [cotangent.exact() for cotangent in cotangents]
        results = results_of(case, inputs, given, case.reference, exact_tensors(inputs))
    return {key: None if value is None else to_numpy(value) for key, value in results.items()}


def _sensitivity(case, inputs, cotangents, expected, size, rng):
    """For each result, the most that relative changes of this size to the inputs move it."""

    def moved(value):
        noise = 1 + size * rng.uniform(-1, 1, value.values.shape)
        return replace(value, values=value.values * noise, dtype=value.values.dtype.name)

    inexact = names(inputs, lambda value: value.values.dtype.kind in "fc")
    most = dict.fromkeys(expected, 0.0)
    for _ in range(6):
        nearby = inputs | {name: moved(inputs[name]) for name in inexact}
        for key, result in exact_results(case, nearby, [*map(moved, cotangents)]).items():
            if result is not None:
                change = np.subtract(*without_equal_infinities(result, expected[key]))
                most[key] = max(most[key], np.abs(change).max(initial=0))
    return most


def _sums_coarsely(case):
    return case.sums_coarsely and paddle.get_device() != "cpu"


def compare(case, inputs, rng, change_cotangent=lambda cotangent: cotangent, via="float32"):
    """Each element may be off by the tolerance times (its size + the tensor's typical size).

    Random problems also cancel: a sum of a few terms can be near 0. So a result may further be off
    by what an error of that tolerance in the inputs would do to it. `via` is a dtype that the
    function casts to.
    """
    cotangents = [change_cotangent(c) for c in cotangents_for(case, inputs, rng)]
    arguments = tensors(inputs)
    actual = results_of(case, inputs, cotangents, arguments=arguments)
    expected, sensitivity = exact_results(case, inputs, cotangents), None
    coarsest = max(TOLERANCE[d] for d in (via, *(inputs[name].dtype for name in floats(inputs))))
    coarsest = max(coarsest, TOLERANCE["float16"] * _sums_coarsely(case))
    tolerance = coarsest * (case.roundings / 2 if coarsest > TOLERANCE["float32"] else 1)
    for key, result in actual.items():
        values = to_numpy(result)
        exact = np.zeros(values.shape) if expected[key] is None else expected[key]
        assert values.shape == exact.shape, key
        values, exact = without_equal_infinities(values, exact)
        assert np.isfinite(exact).all(), f"{key}: the expected value is not finite"
        typical = np.sqrt(np.mean(np.abs(exact) ** 2)) if exact.size else 0
        allowed = tolerance * (np.abs(exact) + typical) + 2.0**-24
        if typical == 0:  # Terms that cancel exactly, as in a LayerNorm of width 1, round in fp32.
            allowed += TOLERANCE["float32"]
        error = np.abs(values - exact)
        if not (error <= allowed).all():
            sensitivity = sensitivity or _sensitivity(
                case, inputs, cotangents, expected, tolerance, rng
            )
            wrong = np.argwhere(~(error <= allowed + sensitivity[key]))
            assert not len(wrong), (
                f"{key}: {len(wrong)} of {exact.size} differ, first at {wrong[0].tolist()}: "
                f"{values[tuple(wrong[0])]} for {exact[tuple(wrong[0])]} (typical {typical:.3g})"
            )
    for name in names(inputs):
        if not inputs[name].frozen:
            assert actual[f"gradient of {name}"].dtype == arguments[name].dtype, name
        if name not in states(inputs):
            assert np.array_equal(to_numpy(arguments[name]), inputs[name].values), f"{name} changed"


def check_case(case, inputs, rng):
    """Makes no allowance for cancellation in fp32, which has the digits to spare."""
    if inputs[floats(inputs)[0]].dtype != "float32" or _sums_coarsely(case):
        return compare(case, inputs, rng)
    return check(
        *(without_constants(case, f) for f in (case.function, case.reference)), inputs, rng
    )
