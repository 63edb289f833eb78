"""The selective scan and its update."""

import numpy as np

from ..reference.scan import selective_scan_ref, selective_state_update_ref
from .case import Arguments, Case, Choices, Operand, exported

EXTENSION = "selective_scan_cuda_pd"


def decay_rates(choose: Choices, *shape: int, is_complex: bool = False) -> Operand:
    rates = -np.exp(choose.rng.uniform(-2, 2, shape))
    if is_complex:
        return choose.parameter(rates + 1j * choose.rng.standard_normal(shape), "complex64")
    return choose.parameter(rates, "float32")


def _step_sizes(
    choose: Choices, *shape: int, channels: tuple[int, ...]
) -> tuple[Operand, Operand, bool]:
    """delta, its bias, and whether they go through softplus. The step is always positive."""
    delta, softplus = choose.activation(*shape), choose.among(True, True, False)
    if not softplus:
        delta.values = np.abs(delta.values) / 4
    low, high = (-4, -1) if softplus else (0, 0.1)
    bias = choose.rng.uniform(low, high, channels)
    return delta, choose.parameter(bias, optional=True), softplus


def _scan(choose: Choices) -> Arguments:
    (batch, channels, length), rng = choose.shape, choose.rng
    # The fastest kernels take real, per-step B and C of up to 16 states.
    is_usual = choose.among(True, False)
    states = 16 if is_usual else choose.among(16, 1, 8, 17, 40, 3)
    is_complex = not is_usual and choose.among(False, True)
    groups = 1 if is_usual else choose.divisor(channels)

    def numbers(*shape: int, optional: bool = False) -> Operand:
        values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if is_complex else 0)
        return choose.parameter(values, "complex64" if is_complex else "float32", optional)

    def selection() -> Operand:
        if not is_usual and choose.among(False, True, False):
            return numbers(channels, states)
        return choose.activation(batch, *[groups] * (groups > 1), states, length * (1 + is_complex))

    delta, bias, softplus = _step_sizes(choose, *choose.shape, channels=(channels,))
    return {
        "u": choose.activation(*choose.shape),
        "delta": delta,
        "A": decay_rates(choose, channels, states, is_complex=is_complex),
        "B": selection(),
        "C": selection(),
        "D": choose.parameter(rng.standard_normal(channels), optional=True),
        "z": choose.activation(*choose.shape, optional=True),
        "delta_bias": bias,
        "delta_softplus": softplus,
        "return_last_state": choose.among(True, False),
        "initial_state": numbers(batch, channels, states, optional=True),
        "seq_idx": choose.sequence_ids() if choose.among(False, True) else None,
        "reverse": choose.among(False, True),
    }


def _update(choose: Choices) -> Arguments:
    (batch, size, _), states = choose.shape, choose.among(16, 5, 8, 64, 328)
    heads = choose.among(0, 1, 6)
    channels = (heads, size) if heads else (size,)
    selection = (batch, choose.divisor(heads), states) if heads else (batch, states)
    slots, indices = choose.slots()
    dt, bias, softplus = _step_sizes(choose, batch, *channels, channels=channels)
    return {
        "x": choose.activation(batch, *channels),
        "state": choose.state(slots, *channels, states),
        "dt": dt,
        "A": decay_rates(choose, *channels, states),
        "B": choose.activation(*selection),
        "C": choose.activation(*selection),
        "D": choose.parameter(choose.rng.standard_normal(channels), optional=True),
        "z": choose.activation(batch, *channels, optional=True),
        "dt_bias": bias,
        "dt_softplus": softplus,
        "state_batch_indices": indices,
    }


CASES = [
    Case(
        "selective_scan_fn", [EXTENSION], exported("selective_scan_fn"), selective_scan_ref, _scan
    ),
    Case(
        "selective_state_update",
        [EXTENSION],
        exported("selective_state_update"),
        selective_state_update_ref,
        _update,
        differentiable=False,
    ),
]
