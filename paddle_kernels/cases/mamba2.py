"""Mamba-2's scan, alone and within its mixer."""

import math

from ..reference.mamba2 import mamba_chunk_scan_combined_ref, mamba_split_conv1d_scan_combined_ref
from . import conv
from .case import Arguments, Case, Choices, exported


def _sizes(choose: Choices) -> tuple[int, int, int, int]:
    """Heads, head size, groups and states."""
    channels = choose.shape[1]
    heads = choose.among(math.gcd(channels, 4), choose.divisor(channels))
    groups = choose.among(math.gcd(heads, 2), choose.divisor(heads))
    return heads, channels // heads, groups, choose.among(8, 1, 19, 64)


def _shared(choose: Choices, heads: int, size: int, states: int) -> Arguments:
    return {
        "A": choose.parameter(-choose.rng.uniform(0.1, 2, heads)),
        "chunk_size": choose.among(256, 1, 7),
        "initial_states": choose.activation(choose.shape[0], heads, size, states, optional=True),
        "seq_idx": choose.sequence_ids(),
        "dt_limit": choose.among((0.0, math.inf), (0.171, 0.703)),
    }


def _scan(choose: Choices) -> Arguments:
    (batch, _, length), (heads, size, groups, states) = choose.shape, _sizes(choose)
    skip = choose.rng.standard_normal(choose.among((heads,), (heads, size)))
    return {
        "x": choose.activation(batch, length, heads, size),
        "dt": choose.activation(batch, length, heads),
        "B": choose.activation(batch, length, groups, states),
        "C": choose.activation(batch, length, groups, states),
        "D": choose.parameter(skip, optional=True),
        "z": choose.activation(batch, length, heads, size, optional=True),
        "dt_bias": choose.parameter(choose.rng.uniform(-2, 0, heads), optional=True),
        "return_final_states": choose.among(True, False),
        "dt_softplus": choose.among(True, False),
        **_shared(choose, heads, size, states),
    }


def _mixer(choose: Choices) -> Arguments:
    (batch, inner, length), (heads, size, groups, states) = choose.shape, _sizes(choose)
    rng, channels, branch = choose.rng, inner + 2 * groups * states, choose.among(0, 3)
    projection = rng.normal(0, max(inner, 1) ** -0.5, (12, inner + branch))
    return {
        "zxbcdt": choose.activation(batch, length, 2 * branch + inner + channels + heads),
        "conv1d_weight": choose.parameter(rng.normal(0, 0.5, (channels, 4))),
        "conv1d_bias": choose.parameter(rng.uniform(-1, 1, channels), optional=True),
        "dt_bias": choose.parameter(rng.uniform(-2, 0, heads)),
        "D": choose.parameter(rng.standard_normal(choose.among((heads,), (heads, size)))),
        "rmsnorm_weight": choose.parameter(rng.uniform(0.5, 1.5, inner), optional=True),
        "rmsnorm_eps": 1e-2,
        "outproj_weight": choose.parameter(projection, choose.dtype),
        "outproj_bias": choose.parameter(rng.uniform(-1, 1, 12), choose.dtype, optional=True),
        "return_final_states": choose.among(False, True),
        "headdim": size,
        "ngroups": groups,
        "norm_before_gate": choose.among(False, True),
        **_shared(choose, heads, size, states),
    }


CASES = [
    Case(
        "mamba_chunk_scan_combined",
        ["mamba2"],
        exported("mamba_chunk_scan_combined"),
        mamba_chunk_scan_combined_ref,
        _scan,
        roundings=4,
    ),
    Case(
        "mamba_split_conv1d_scan_combined",
        ["mamba2", conv.EXTENSION, "fused_ln", "gated"],
        exported("mamba_split_conv1d_scan_combined"),
        mamba_split_conv1d_scan_combined_ref,
        _mixer,
        roundings=12,
        uses_paddles_kernels=True,
    ),
]
