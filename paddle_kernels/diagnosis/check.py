"""Compares every operator, and its gradients, with its reference in float64 on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._extensions import installed_folder
from .cases import Case, Function, all_cases

# Of the relative error in the 2-norm: for the half types, about four roundings.
_BOUNDS = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}


def check(device: str, statuses: Sequence[dict[str, Any]]) -> bool:
    """Prints a line for each operator, and says whether some ran and all of those passed."""
    dtypes = {status["name"]: status["dtypes"].get(device[:3]) for status in statuses}
    outcomes = []
    for case in all_cases():
        if missing := [name for name in case.extensions if not installed_folder(name)]:
            print(f"{case.name:<32} skipped: {missing[0]} is not installed")
            continue
        served = ["float32"] if case.uses_paddles_kernels else dtypes[case.extensions[0]]
        try:
            errors = {dtype: _error(case, device, dtype) for dtype in served or _BOUNDS}
        except Exception as error:  # Whatever it is, the other operators are still worth checking.
            passed, details = False, f"{type(error).__name__}: {error}"
        else:
            passed = all(error <= _BOUNDS[dtype] for dtype, error in errors.items())
            details = "  ".join(f"{dtype} {error:.0e}" for dtype, error in errors.items())
        outcomes.append(passed)
        print(f"{case.name:<32} {'ok' if passed else 'FAILED':<7} {details}", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} operators agree with their references on {device}")
    return bool(outcomes) and all(outcomes)


def _error(case: Case, device: str, dtype: str) -> float:
    """The largest among the outputs and gradients; NaN if any is."""
    paddle.set_device(device)
    actual = _results(case.function, case, dtype)
    paddle.set_device("cpu")
    expected = _results(case.reference, case, "float64")
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def _results(function: Function, case: Case, dtype: str) -> list[Any]:
    rng = np.random.default_rng(0)

    def random(shape: Sequence[int], dtype: str | paddle.dtype) -> Tensor:
        # Multiples of 1/32 below 8 are exact in every dtype, so all runs get the same values.
        values = np.round(rng.standard_normal(shape) * 32) / 32
        return paddle.to_tensor(values.astype("float32")).astype(dtype)

    inputs = [random(shape, dtype) for shape in case.shapes]
    for tensor in inputs:
        tensor.stop_gradient = not case.differentiable
    outputs = function(*inputs)
    results = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if case.differentiable:
        results += paddle.grad(results, inputs, [random(y.shape, y.dtype) for y in results])
    return [r.astype("float64" if dtype == "float64" else "float32").numpy() for r in results]
