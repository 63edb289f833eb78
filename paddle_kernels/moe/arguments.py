"""The forms that the experts' weights may have, to and from a flat list of tensors."""

from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .._runtime.arguments import TENSOR_TYPES, require_dense
from .._runtime.autograd import Tensors, needs_gradient
from ..weight_only.weight import TENSORS, QuantizedWeight


class Form(NamedTuple):
    """Holds no tensor."""

    length: int = 1  # In the flat list.
    is_list: bool = False
    quantized: tuple[list[int], ...] = ()  # Each expert's inputs, bits and group size.

    def for_binding(self, tensors: Tensors) -> Any:
        if not self.quantized:
            return list(tensors) if self.is_list else tensors[0]
        size = len(TENSORS)
        return [[*tensors[size * e : size * (e + 1)], *own] for e, own in enumerate(self.quantized)]

    def for_graph(self, op: str, tensors: Tensors) -> Tensor | None:
        if self.quantized:
            raise NotImplementedError(f"{op} needs eager mode for quantised weights")
        return paddle.stack(list(tensors)) if self.is_list else tensors[0]


def flattened(op: str, name: str, given: Any, dtype: paddle.dtype | None) -> tuple[Form, Tensors]:
    """Casts those that are not quantised, if there is a `dtype`."""

    def cast(tensor: Tensor | None) -> Tensor | None:
        if dtype is None or tensor is None or tensor.dtype == dtype:
            return tensor
        require_dense(op, {name: tensor})
        return as_dtype(tensor, dtype)

    if not isinstance(given, list | tuple):
        return Form(), [cast(given)]
    if not given:
        raise ValueError(f"{op}: {name} must have at least one expert, got an empty list")
    if all(isinstance(own, TENSOR_TYPES) for own in given):
        return Form(len(given), True), [*map(cast, given)]
    if not all(isinstance(own, QuantizedWeight) for own in given):
        kinds = " and ".join(sorted({type(own).__name__ for own in given}))
        raise TypeError(
            f"{op}: {name} must hold only tensors or only QuantizedWeights, got {kinds}"
        )
    fields = [own.kernel_arguments() for own in given]
    tensors = [tensor for own in fields for tensor in own[: len(TENSORS)]]
    if needs_gradient(tensors):
        raise NotImplementedError(f"{op} has no gradient for the scales of {name}")
    return Form(len(tensors), True, tuple(own[len(TENSORS) :] for own in fields)), tensors
