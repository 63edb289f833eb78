"""Compares every operator, and its gradients, with its reference in float64 on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._runtime.loading import installed_folder
from ..builder.extensions import EXTENSIONS
from ..builder.toolchain import describe
from ..cases import all_cases
from ..cases.case import Case, Choices, Operand, Role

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
        if device[:3] == "gpu" and (lack := _lack_on_gpu(case.extensions[0], device, statuses)):
            print(f"{case.name:<32} skipped: {lack}")
            continue
        served = dtypes[case.extensions[0]] or [*_BOUNDS]
        served = served[:1] if case.uses_paddles_kernels else served  # The most precise.
        try:
            errors = {dtype: _error(case, device, dtype) for dtype in served}
        except Exception as error:  # Whatever it is, the other operators are still worth checking.
            passed, details = False, f"{type(error).__name__}: {error}"
        else:
            least = _BOUNDS["float16"] if case.sums_coarsely and device != "cpu" else 0
            passed = all(error <= max(least, _BOUNDS[dtype]) for dtype, error in errors.items())
            details = "  ".join(f"{dtype} {error:.0e}" for dtype, error in errors.items())
        outcomes.append(passed)
        print(f"{case.name:<32} {'ok' if passed else 'FAILED':<7} {details}", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} operators agree with their references on {device}")
    return bool(outcomes) and all(outcomes)


def _lack_on_gpu(name: str, device: str, statuses: Sequence[dict[str, Any]]) -> str | None:
    """What a sound install is without, if the GPU or the toolkit is too old for it."""
    extension, status = EXTENSIONS[name], next(s for s in statuses if s["name"] == name)
    major, minor = paddle.device.cuda.get_device_capability(int(device.partition(":")[2]))
    if 10 * major + minor < extension.least_architecture:
        return f"the kernels of {name} need sm_{extension.least_architecture} or newer"
    if extension.feature and describe(extension.feature) in status["left_out"]:
        return f"this build leaves out {describe(extension.feature)}"
    if extension.feature and not status["dtypes"].get("gpu"):
        return status["reason"]
    return None


def _error(case: Case, device: str, dtype: str) -> float:
    """The largest among the outputs and gradients; NaN if any is."""
    arguments = case.arguments(Choices(np.random.default_rng(0), dtype=dtype))
    paddle.set_device(device)
    actual = _results(case, case.function, arguments, exact=False)
    paddle.set_device("cpu")
    expected = _results(case, case.reference, arguments, exact=True)
    errors = []
    for ours, exact in zip(actual, expected, strict=True):
        compared = np.isfinite(exact) | (ours != exact)  # The log-sum-exp of nothing is -inf.
        size = np.linalg.norm(exact[compared]) or 1.0  # A gradient may be all zeros.
        errors.append(np.linalg.norm(ours[compared] - exact[compared]) / size)
    return float(np.max(errors))


def _tensor(values: Any, dtype: str | paddle.dtype, exact: bool) -> Tensor:
    if values.dtype.kind != "f":
        return paddle.to_tensor(values.astype(dtype))
    # Multiples of 1/32 below 8 are exact in every dtype, so all runs get the same values.
    rounded = paddle.to_tensor((np.round(values * 32) / 32).astype("float32"))
    return rounded.astype("float64" if exact else dtype)


def _results(
    case: Case, function: Callable[..., Any], arguments: dict[str, Any], exact: bool
) -> list[Any]:
    operands = {name: value for name, value in arguments.items() if isinstance(value, Operand)}
    tensors = {name: _tensor(given.values, given.dtype, exact) for name, given in operands.items()}

    def with_role(*roles: Role) -> list[Tensor]:
        return [tensors[name] for name, operand in operands.items() if operand.role in roles]

    leaves = with_role(Role.ACTIVATION, Role.PARAMETER) if case.differentiable else []
    for leaf in leaves:
        leaf.stop_gradient = False
    outputs = function(**arguments | tensors)
    results = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if leaves:
        rng = np.random.default_rng(1)
        tracked = [y for index, y in enumerate(results) if index not in case.constant_outputs]
        cotangents = [_tensor(rng.standard_normal(y.shape), y.dtype, exact) for y in tracked]
        results += paddle.grad(tracked, leaves, cotangents)
    results += with_role(Role.STATE)
    return [result.astype("float64" if exact else "float32").numpy() for result in results]
