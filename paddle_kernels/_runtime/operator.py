"""The one way in which operators run: directly, under autograd, or in a graph."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, in_dynamic_mode

from . import autograd
from .amp import WithoutAmp
from .autograd import Backward, Tensors, is_eager_without_grad, needs_gradient
from .graph import call_registered
from .loading import native


class Forward(NamedTuple):
    """A forward pass that a backward may follow."""

    outputs: Tensors  # Those that have a gradient.
    saved: Tensors
    backward: Backward  # Holds no tensor, so that Paddle alone decides what stays in memory.
    optional_gradients: Sequence[bool]  # An unused output's gradient is None, not zeros.


class Operator:
    """Takes its tensors, then its other arguments, by position; returns a list of tensors.

    A binding declares most operators (`KernelOperator`). One that is made of several kernels, or of
    Paddle's operators, is a subclass with the three methods below. AMP casts nothing for them.
    """

    input_count: int
    takes_distributed = False  # If so, distributed tensors go to `in_graph`.

    def forward(self, *arguments: Any) -> Tensors:
        """Where no gradient is needed."""
        raise NotImplementedError

    def forward_for_backward(self, *arguments: Any) -> Forward:
        raise NotImplementedError

    def in_graph(self, *arguments: Any) -> Tensors:
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> Any:
        is_direct = is_eager_without_grad()
        if not is_direct and not in_dynamic_mode():
            return self.in_graph(*arguments)
        try:
            if not is_direct and needs_gradient(inputs := arguments[: self.input_count]):
                return self._under_autograd(inputs, arguments)
            return self.forward(*arguments)
        except NotImplementedError:  # Looking for them first would cost every call host time.
            inputs = arguments[: self.input_count]
            if not (self.takes_distributed and any(t is not None and t.is_dist() for t in inputs)):
                raise
        with WithoutAmp():
            return self.in_graph(*arguments)

    def _under_autograd(self, inputs: Tensors, arguments: Sequence[Any]) -> Tensors:
        with paddle.set_grad_enabled(False), WithoutAmp():
            outputs, saved, backward, optional = self.forward_for_backward(*arguments)
        return autograd.attach(backward, inputs, saved, outputs, optional)


def _refuse(message: str, *_: object) -> Tensors:
    raise NotImplementedError(message)


class KernelOperator(Operator):
    """An operator that a binding declares (common/binding/operator.h), loaded on first use."""

    def __init__(self, extension: str, key: str) -> None:
        self._extension, self._key = extension, key

    @cached_property
    def schema(self) -> Any:
        return getattr(native(self._extension), self._key)

    @cached_property
    def input_count(self) -> int:  # type: ignore[override]
        return len(self.schema.inputs)

    @cached_property
    def takes_distributed(self) -> bool:  # type: ignore[override]
        return self.schema.takes_distributed

    @cached_property
    def forward(self) -> Callable[..., Tensors]:
        return self.schema.forward

    def in_graph(self, *arguments: Any) -> Tensors:
        if not self.schema.is_registered:
            raise NotImplementedError(f"{self.schema.name} needs eager mode")
        return call_registered(self.schema, arguments)

    def _under_autograd(self, inputs: Tensors, arguments: Sequence[Any]) -> Tensors:
        schema = self.schema
        named = dict(zip(schema.inputs, inputs, strict=True))
        if schema.backward is None or needs_gradient(map(named.get, schema.constants)):
            return self._without_gradient(named, arguments)
        outputs = dict(zip(schema.outputs, schema.forward(*arguments), strict=True))
        named |= outputs
        saved = [named[name] for name in schema.backward_inputs if name in named]
        tracked = [name for name in outputs if name not in schema.constants]
        optional = [schema.is_optional_in_backward[f"{name}@GRAD"] for name in tracked]
        options = arguments[len(inputs) :][: schema.backward_option_count]
        backward = partial(self._backward, options)
        results = autograd.attach(backward, inputs, saved, [*map(outputs.get, tracked)], optional)
        return list((outputs | dict(zip(tracked, results, strict=True))).values())

    def _backward(self, options: Sequence[object], saved: Tensors, gradients: Tensors) -> Tensors:
        schema, saved_left = self.schema, iter(saved)
        tracked = (f"{name}@GRAD" for name in schema.outputs if name not in schema.constants)
        given = dict(zip(tracked, gradients, strict=True))
        tensors = (given[n] if n in given else next(saved_left) for n in schema.backward_inputs)
        results = dict(zip(schema.differentiable, schema.backward(*tensors, *options), strict=True))
        return [results.get(name) for name in schema.inputs]

    def _without_gradient(self, inputs: dict[str, Tensor], arguments: Sequence[Any]) -> Tensors:
        """The forward works, and a backward that reaches its results raises."""
        schema = self.schema
        outputs = schema.forward(*arguments)
        written = [inputs[name] for name in schema.overwritten]
        lacking = (name for name in inputs if name not in schema.differentiable)
        names = ", ".join(name for name in lacking if needs_gradient([inputs[name]]))
        backward = partial(_refuse, f"{schema.name} has no gradient for {names}")
        results = [*outputs, *(tensor.detach() for tensor in written)]
        tracked = autograd.attach(backward, [*inputs.values()], [], results, [True] * len(results))
        for tensor, value in zip(written, tracked[len(outputs) :], strict=True):
            autograd.rebase(tensor, value)
        return tracked[: len(outputs)]
