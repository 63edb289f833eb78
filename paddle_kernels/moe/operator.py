"""Runs an operator of ops/moe/binding.cc, whose last inputs are the experts' weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .._runtime.autograd import Tensors
from .._runtime.operator import Forward, KernelOperator, Operator
from .arguments import Form

_PLAIN_INPUTS = 3


class ExpertOperator(Operator):
    """Takes three tensors, the flattened weights and the activation's code."""

    def __init__(self, kernel: KernelOperator, forms: Sequence[Form]) -> None:
        self.kernel, self.forms = kernel, [Form()] * _PLAIN_INPUTS + [*forms]
        self.input_count = sum(form.length for form in self.forms)

    def forward(self, *arguments: Any) -> Tensors:
        return self.kernel.schema.eager_forward(*self._inputs(arguments), arguments[-1], False)

    def forward_for_backward(self, *arguments: Any) -> Forward:
        *tensors, activation = arguments
        y, *kept = self.kernel.schema.eager_forward(*self._inputs(tensors), activation, True)
        wanted = sum(
            any(t is not None and not t.stop_gradient for t in own) << index
            for index, (_, own) in enumerate(self._split(tensors))
        )
        backward = partial(self._backward, activation, wanted)
        return Forward([y], [*tensors, *kept], backward, [False])

    def in_graph(self, *arguments: Any) -> Tensors:
        name = self.kernel.schema.name.removeprefix("paddle_kernels_")
        inputs = [form.for_graph(name, own) for form, own in self._split(arguments)]
        return self.kernel.in_graph(*inputs, arguments[-1])

    def _backward(self, activation: int, wanted: int, saved: Tensors, dy: Tensors) -> Tensors:
        given = *self._inputs(saved), *saved[self.input_count :], *dy
        results = self.kernel.schema.eager_backward(*given, activation, wanted)
        pairs = zip(self.forms, results, strict=True)
        return [gradient for form, own in pairs for gradient in own or [None] * form.length]

    def _inputs(self, flat: Tensors) -> list[Any]:
        return [form.for_binding(own) for form, own in self._split(flat)]

    def _split(self, flat: Tensors) -> Iterator[tuple[Form, Tensors]]:
        start = 0
        for form in self.forms:
            yield form, flat[start : start + form.length]
            start += form.length
