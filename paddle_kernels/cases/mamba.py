"""The Mamba mixer."""

from ..reference.mamba import mamba_inner_ref
from . import conv, scan
from .case import Arguments, Case, Choices, Operand, exported

_RANK, _STATES, _HIDDEN = 5, 8, 12


def _mixer(choose: Choices) -> Arguments:
    (batch, channels, length), rng = choose.shape, choose.rng
    inputs_first, is_complex = choose.among(True, False), choose.among(False, False, True)
    width = _STATES * (1 + is_complex)

    def matrix(inputs: int, outputs: int) -> Operand:
        values = rng.normal(0, max(inputs, 1) ** -0.5, (inputs, outputs))
        return choose.parameter(values if inputs_first else values.T, choose.dtype)

    def vector(size: int, low: float, high: float) -> Operand:
        return choose.parameter(rng.uniform(low, high, size), choose.dtype, optional=True)

    arguments = {
        "xz": choose.activation(batch, 2 * channels, length),
        "conv1d_weight": choose.parameter(rng.normal(0, 0.5, (channels, 1, 4))),
        "conv1d_bias": vector(channels, -1, 1),
        "x_proj_weight": matrix(channels, _RANK + 2 * width),
        "delta_proj_weight": matrix(_RANK, channels),
        "out_proj_weight": matrix(channels, _HIDDEN),
        "out_proj_bias": vector(_HIDDEN, -1, 1),
        "A": scan.decay_rates(choose, channels, _STATES, is_complex=is_complex),
        "D": vector(channels, -1, 1),
        "delta_bias": vector(channels, -4, -1),
        "is_paddle_linear": inputs_first,
    }
    if choose.among(False, True):
        arguments |= {"B_proj_bias": vector(width, -1, 1), "c_rms_weight": vector(width, 0.5, 1.5)}
        arguments |= {"dt_rms_weight": vector(channels, 0.5, 1.5), "b_c_dt_rms_eps": 1e-2}
        arguments |= {"seq_idx": choose.sequence_ids()}
    return arguments


CASES = [
    Case(
        "mamba_inner_fn",
        [conv.EXTENSION, scan.EXTENSION],
        exported("mamba_inner_fn"),
        mamba_inner_ref,
        _mixer,
        roundings=12,
        uses_paddles_kernels=True,
    )
]
