"""Every operator on problems whose sizes, dtypes, strides and options are drawn together.

By default a few small ones, always the same. With --random-seconds they are larger and keep coming.
"""

import itertools
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from paddle_kernels.cases.case import Choices, Role
from tests.comparison import compare, exact_results
from tests.operators import (
    EACH_CASE,
    as_inputs,
    cotangents_for,
    dtypes_of,
    floats,
    names,
    results_of,
    trained,
)
from tests.support import to_numpy

WINDOWS = ["", "", "+offset", "+gaps", "+reversed", "+upended"]


@dataclass
class Drawn(Choices):
    draw: Any = None

    def among(self, *options):
        return self.draw(st.sampled_from(options))


def sizes(most):
    """Any, or at and beside a multiple of a power of two, where kernels change their ways."""
    multiples = [n for step in (4, 8, 32) for n in range(step, most + 1, step)[:12]]
    return st.one_of(
        st.sampled_from(multiples),
        st.integers(1, most),
        st.builds(int.__add__, st.sampled_from(multiples), st.sampled_from([-1, 1])),
    )


def shapes(is_large):
    if not is_large:
        return st.tuples(st.integers(1, 4), sizes(40), sizes(70))
    axes = st.tuples(st.integers(1, 17), sizes(1100), sizes(300))
    long = st.tuples(st.integers(1, 2), sizes(64), st.integers(300, 2200))
    return st.one_of(axes, axes, axes, long).map(_affordable)


def _affordable(shape):
    batch, channels, length = shape
    return (
        max(1, min(batch, 40_000 // (channels * length))),
        min(channels, 80_000 // length),
        length,
    )


def layout_of(choose, value, usual):
    """Often the problem's usual one, since the fastest kernels want all activations in one."""
    if value.values.ndim == 0 or (usual and value.role is not Role.ACTIVATION):
        return "first"
    order = usual or choose.among("first", "last") + choose.among(*WINDOWS)
    return order if value.values.ndim > 1 else order.replace("last", "first")


def draw_problem(case, draw, is_large):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    choose = Drawn(rng, draw(shapes(is_large)), draw(st.sampled_from(dtypes_of(case))), draw)
    inputs = as_inputs(case, case.arguments(choose))
    usual, is_whole = choose.among("first", "last", None), choose.among(True, False)
    for name in names(inputs):
        value = inputs[name]
        if not is_whole and value.optional and choose.among(False, True):
            inputs[name] = None
            continue
        value.layout = layout_of(choose, value, usual)
        value.frozen = value.frozen or (not is_whole and choose.among(False, False, True))
    note(
        {
            k: (v.values.shape, v.dtype, v.layout, v.frozen) if k in names(inputs) else v
            for k, v in inputs.items()
        }
    )
    return choose, usual, inputs


@pytest.fixture
def explore(request, monkeypatch):
    """Runs a test of (draw, is_large) on its examples."""
    # Hypothesis would mix in the constants of whichever of our modules have been imported so far.
    monkeypatch.setattr(
        providers, "_get_local_constants", lambda: providers._local_constants, False
    )
    seconds = request.config.getoption("--random-seconds")

    def run(test, examples):
        deadline = time.monotonic() + seconds
        for number in itertools.count():

            @seed(number)
            @settings(
                max_examples=examples // (1 + 2 * (number % 2)),
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
                phases=[Phase.generate],
                report_multiple_bugs=False,
            )
            @given(st.data())
            def one_round(data):
                test(data.draw, is_large=number % 2 == 1)  # noqa: B023

            one_round()
            if time.monotonic() >= deadline:
                return

    return run


@EACH_CASE
def test_agrees_with_the_reference(device, case, explore):
    def test(draw, is_large):
        choose, usual, inputs = draw_problem(case, draw, is_large)

        def laid_out(cotangent):
            if not usual and cotangent.values.ndim and choose.among(False, False, True):
                rows = np.broadcast_to(cotangent.values[:1], cotangent.values.shape)
                return replace(cotangent, values=rows, layout="first+broadcast")
            return replace(
                cotangent, layout=layout_of(choose, replace(cotangent, role=Role.ACTIVATION), usual)
            )

        compare(case, inputs, choose.rng, laid_out)

    explore(test, 25)


@EACH_CASE
def test_nan_and_infinity_stay_where_the_formula_puts_them(device, case, explore):
    def test(draw, is_large):
        choose, _, inputs = draw_problem(case, draw, is_large)
        cotangents = cotangents_for(case, inputs, choose.rng) if trained(inputs) else []
        candidates = {name: inputs[name] for name in floats(inputs)} | dict(enumerate(cotangents))
        poisoned = candidates[choose.among(*candidates)]
        if poisoned.values.size == 0:
            return
        # The ends of an axis are where a kernel meets its padding.
        where = tuple(
            choose.among(draw(st.integers(0, n - 1)), n - 1, 0) for n in poisoned.values.shape
        )
        poisoned.values[where] = poison = choose.among(math.nan, math.inf, -math.inf)
        is_complex = any(inputs[name].values.dtype.kind == "c" for name in names(inputs))
        if is_complex and where and poisoned.values.shape[-1] % 2 == 0:
            # A real tensor may hold the two parts of each complex number in turn.
            poisoned.values[(*where[:-1], where[-1] ^ 1)] = poison
        note(f"{poison} at {where} of {poisoned.values.shape}")
        expected = exact_results(case, inputs, cotangents)
        for key, result in results_of(case, inputs, cotangents).items():
            ours = np.isfinite(to_numpy(result))
            exact = np.isfinite(0 if expected[key] is None else expected[key]) | np.zeros_like(ours)
            if case.masks_by_multiplying:
                first = inputs[names(inputs)[0]].values
                batch = len(first) if first.ndim == 4 else 1  # Packed tensors lack that axis.
                ours, exact = (finite.reshape(batch, -1).all(1) for finite in (ours, exact))
                if device == "gpu":  # It may fill the batch rows that hold it, and no other.
                    is_batched = poisoned.values.ndim == 4 or not poisoned.optional
                    exact[where[0] if is_batched and len(poisoned.values) == batch else ...] = False
            spread = np.argwhere(exact & ~ours)
            assert not len(spread), f"{key}: spread to {len(spread)}, first at {spread[0].tolist()}"
            # A state that restarts at the last step need not depend on a weight.
            must_show = key == "output 0" if poisoned.role is Role.PARAMETER else "output" in key
            if must_show and math.isnan(poison) and not case.masks_by_multiplying:
                rows = (np.atleast_1d(finite).all(-1) for finite in (ours, exact))
                assert np.array_equal(*rows), f"{key}: a NaN was lost"

    explore(test, 25)
