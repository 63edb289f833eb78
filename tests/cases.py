"""Random arguments for each operator, as keyword dictionaries."""

import numpy as np

from tests.support import Input


def norm(rng, shape, dtype="float32", weight_dtype=None, centered=True):
    width, weight_dtype = shape[-1], weight_dtype or dtype
    weight = rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width)
    inputs = {"x": Input(rng.normal(0.3, 2, shape), dtype), "weight": Input(weight, weight_dtype)}
    if centered:
        inputs["bias"] = Input(rng.normal(0, 0.3, width), weight_dtype)
    return inputs | {"epsilon": 1e-5}


def fusions(rng, shape, dtype="float32", residual=None, gate=None):
    """`residual` is its dtype, and `gate` says whether that comes "before" or "after" the norm."""
    options = {}
    if residual:
        options["residual"] = Input(rng.standard_normal(shape), residual)
    if gate:
        options |= {
            "gate": Input(rng.standard_normal(shape), dtype),
            "norm_before_gate": gate == "after",
        }
    return options


def sequence_ids(rng, batch, length, dtype="int32", padding=False):
    ids = (rng.random((batch, length)) < max(0.05, 3 / max(length, 1))).cumsum(1)
    return Input(np.where(padding & (ids % 4 == 2), -1, ids), dtype)


def conv(rng, shape, dtype="float32", layout="first", width=4, weight_dtype=None):
    return {
        "x": Input(rng.standard_normal(shape), dtype, layout),
        "weight": Input(rng.normal(0, 0.5, (shape[1], width)), weight_dtype or dtype),
        "bias": Input(rng.normal(0, 0.5, shape[1]), weight_dtype or dtype),
        "activation": "silu",
    }


def conv_states(rng, shape, width, dtype="float32", layout="first"):
    states = Input(rng.standard_normal((*shape[:2], width - 1)), dtype, layout)
    return {"initial_states": states, "return_final_states": True}


def numbers(rng, shape, is_complex=False):
    if is_complex:
        return Input(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), "complex64")
    return Input(rng.standard_normal(shape))


def decay_rates(rng, shape, is_complex=False):
    rates = -np.exp(rng.uniform(-2, 2, shape))
    return (
        Input(rates + 1j * rng.standard_normal(shape), "complex64") if is_complex else Input(rates)
    )


def scan(rng, shape, dtype="float32", layout="first", states=16, groups=None, is_complex=False):
    batch, channels, length = shape
    steps = length * (2 if is_complex else 1)
    selection = (batch, states, steps) if groups is None else (batch, groups, states, steps)
    return {
        "u": Input(rng.standard_normal(shape), dtype, layout),
        "delta": Input(rng.standard_normal(shape), dtype, layout),
        "A": decay_rates(rng, (channels, states), is_complex),
        "B": Input(rng.standard_normal(selection), dtype, layout),
        "C": Input(rng.standard_normal(selection), dtype, layout),
        "D": Input(rng.standard_normal(channels)),
        "z": Input(rng.standard_normal(shape), dtype, layout),
        "delta_bias": Input(rng.uniform(-5, -1, channels)),
        "delta_softplus": True,
    }


def state_update(rng, batch, channels, states, dtype="float32", state_dtype="float32", groups=1):
    """`channels` is (channels,) or (heads, channels)."""
    selection = (batch, states) if len(channels) == 1 else (batch, groups, states)
    return {
        "state": Input(rng.standard_normal((batch, *channels, states)), state_dtype, frozen=True),
        "x": Input(rng.standard_normal((batch, *channels)), dtype),
        "dt": Input(rng.standard_normal((batch, *channels)), dtype),
        "A": decay_rates(rng, (*channels, states)),
        "B": Input(rng.standard_normal(selection), dtype),
        "C": Input(rng.standard_normal(selection), dtype),
        "D": Input(rng.standard_normal(channels), dtype),
        "z": Input(rng.standard_normal((batch, *channels)), dtype),
        "dt_bias": Input(rng.uniform(-3, 0, channels)),
        "dt_softplus": True,
    }


def mamba(rng, shape, dtype="float32", layout="last", paddle_linear=True, is_complex=False):
    batch, channels, length = shape
    rank, states, hidden = 5, 8, 12

    def matrix(inputs, outputs):
        values = rng.normal(0, inputs**-0.5, (inputs, outputs))
        return Input(values if paddle_linear else values.T, dtype)

    return {
        "xz": Input(rng.standard_normal((batch, 2 * channels, length)), dtype, layout),
        "conv1d_weight": Input(rng.normal(0, 0.5, (channels, 1, 4)), dtype),
        "conv1d_bias": Input(rng.normal(0, 0.5, channels), dtype),
        "x_proj_weight": matrix(channels, rank + 2 * states * (2 if is_complex else 1)),
        "delta_proj_weight": matrix(rank, channels),
        "out_proj_weight": matrix(channels, hidden),
        "out_proj_bias": Input(rng.standard_normal(hidden)),
        "A": decay_rates(rng, (channels, states), is_complex),
        "D": Input(rng.standard_normal(channels)),
        "delta_bias": Input(rng.uniform(-4, -1, channels)),
        "is_paddle_linear": paddle_linear,
    }
