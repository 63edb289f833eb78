"""The gated activations."""

from ..reference.gated import geglu_ref, swiglu_ref
from .case import Arguments, Case, Choices, exported


def _swiglu(choose: Choices) -> Arguments:
    batch, channels, length = choose.shape
    leading = choose.among((batch, length), (length,), (), (batch, 2, 1, 3, length % 7 + 1))
    if choose.among(False, True):
        return {"gate": choose.activation(*leading, 2 * channels)}
    gate = choose.activation(*leading, channels)
    return {"gate": gate, "up": choose.activation(*leading, channels, optional=channels % 2 == 0)}


def _geglu(choose: Choices) -> Arguments:
    return _swiglu(choose) | {"approximate": choose.among(False, True, False)}


CASES = [
    Case("swiglu", ["gated"], exported("swiglu"), swiglu_ref, _swiglu),
    Case("geglu", ["gated"], exported("geglu"), geglu_ref, _geglu),
]
