"""Makes each case the first operator of a process, so that no other has loaded what it needs."""

import multiprocessing
import sys

import numpy as np
import paddle

from tests.operators import CASES, cotangents_for, problem, results_of


def both_passes(case):
    rng = np.random.default_rng(0)
    inputs = problem(case, rng)
    results_of(case, inputs, cotangents_for(case, inputs, rng))


def fails(case):
    process = multiprocessing.get_context("fork").Process(target=both_passes, args=[case])
    process.start()
    process.join()
    return process.exitcode != 0


if __name__ == "__main__":
    paddle.set_device("cpu")
    assert not [name for name in sys.modules if name.endswith("._native")]
    assert not (failed := [case.name for case in CASES if fails(case)]), failed
