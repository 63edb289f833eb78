"""The gated activations."""

import math
from collections.abc import Callable

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener


def _gated(gate: Tensor, up: Tensor | None, share: Callable[[Tensor], Tensor]) -> Tensor:
    wide = widener(gate)
    x, factor = paddle.chunk(wide(gate), 2, -1) if up is None else (wide(gate), wide(up))
    return as_dtype(x * share(x) * factor, gate.dtype)


def swiglu_ref(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated(gate, up, paddle.nn.functional.sigmoid)


def geglu_ref(gate: Tensor, up: Tensor | None = None, approximate: bool = False) -> Tensor:
    if approximate:
        factor = math.sqrt(2 / math.pi)
        return _gated(gate, up, lambda x: (1 + (factor * (x + 0.044715 * x * x * x)).tanh()) / 2)
    return _gated(gate, up, lambda x: (1 + (x / math.sqrt(2)).erf()) / 2)
