"""The causal convolution and its update."""

from ..reference.conv import causal_conv1d_ref, causal_conv1d_update_ref
from .case import Arguments, Case, Choices, exported

EXTENSION = "causal_conv1d_cuda_pd"


def _filter(choose: Choices) -> tuple[int, Arguments]:
    channels, dtype = choose.shape[1], choose.parameter_dtype()
    # Width 4 with SiLU has kernels of its own, and so is half of all problems.
    is_tuned = choose.among(True, False)
    width = 4 if is_tuned else choose.among(4, 2, 3, 5, 6, 7, 8, 1)
    return width, {
        "weight": choose.parameter(choose.rng.normal(0, 0.5, (channels, width)), dtype),
        "bias": choose.parameter(choose.rng.normal(0, 0.5, channels), dtype, optional=True),
        "activation": "silu" if is_tuned else choose.among("swish", None),
    }


def _convolution(choose: Choices) -> Arguments:
    width, filters = _filter(choose)
    arguments = {"x": choose.activation(*choose.shape)} | filters
    if choose.among(False, False, True):
        return arguments | {"seq_idx": choose.sequence_ids(with_padding=True)}
    states = choose.activation(*choose.shape[:2], width - 1, optional=True)
    return arguments | {"initial_states": states, "return_final_states": choose.among(True, False)}


def _update(choose: Choices) -> Arguments:
    (batch, channels, _), (width, filters) = choose.shape, _filter(choose)
    slots, indices = choose.slots()
    size = max(width + choose.among(0, -1, 3), 1)
    state = choose.state(slots, channels, size)
    ring = choose.indices(choose.rng.integers(0, 100, batch)) if choose.among(False, True) else None
    x = choose.activation(batch, channels, *choose.among((), (1,), (3,), (9,)))
    return {
        "x": x,
        "conv_state": state,
        "cache_seqlens": ring,
        "conv_state_indices": indices,
    } | filters


CASES = [
    Case(
        "causal_conv1d_fn",
        [EXTENSION],
        exported("causal_conv1d_fn"),
        causal_conv1d_ref,
        _convolution,
    ),
    Case(
        "causal_conv1d_update",
        [EXTENSION],
        exported("causal_conv1d_update"),
        causal_conv1d_update_ref,
        _update,
        differentiable=False,
    ),
]
