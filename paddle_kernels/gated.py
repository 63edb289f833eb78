"""The gated activations of a transformer's MLP."""

from paddle import Tensor

from ._runtime.arguments import public
from ._runtime.loading import require_installed
from ._runtime.operator import KernelOperator

require_installed("gated")
_of_pair = KernelOperator("gated", "gated")
_of_halves = KernelOperator("gated", "gated_halves")
_SILU, _GELU, _GELU_TANH = range(3)


@public
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up. Without `up`, the two are the halves of gate's last axis."""
    return _gated(gate, up, _SILU)


@public
def geglu(gate: Tensor, up: Tensor | None = None, approximate: bool = False) -> Tensor:
    """gelu(gate) * up, with tanh if `approximate`. Without `up`, as `swiglu`."""
    if isinstance(approximate, str):  # PyTorch's "none" would count as true.
        raise TypeError(f"geglu: approximate must be a bool, got {approximate!r}")
    return _gated(gate, up, _GELU_TANH if approximate else _GELU)


def _gated(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return (_of_halves(gate, activation) if up is None else _of_pair(gate, up, activation))[0]
