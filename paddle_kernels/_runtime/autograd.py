"""Joins results that are already computed to eager mode's autograd graph.

A PyLayer crashes on a second backward and fails under `paddle.grad`, and a registered operator is
handed copies of views. So a registered operator that computes nothing holds the graph's edges
(common/binding/autograd_node.h), and the tensors themselves pass it by:

- Saved tensors go in as dense runs of memory. Paddle checks their versions, frees them, and gives
  them to the hooks of recompute and offloading.
- A hook takes each output's gradient before Paddle would copy it. The caller gets a view of the
  output, so that the caller's own hooks come first.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor, _C_ops, is_grad_enabled
from paddle.base.framework import global_var

from .amp import WithoutAmp

Tensors = Sequence[Tensor | None]
# From the saved tensors and the outputs' gradients to the inputs' gradients.
Backward = Callable[[Tensors, Tensors], Tensors]

# Paddle 3 has one entry for eager mode and its new graphs; Paddle 2.6 has the eager one alone.
run_registered = getattr(_C_ops, "_run_custom_op", paddle.base.core.eager._run_custom_op)

_has_grad = getattr(paddle.base.core, "_has_grad", None)  # Paddle 2.6 keeps it in the tracer.

_NODE, _NODE_OUTPUTS = "paddle_kernels_autograd_node", 3
_native: Any = None
# A call lives as long as its hooks, which its node owns.
_calls: "WeakValueDictionary[int, _Call]" = WeakValueDictionary()


def register_node(native: Any) -> None:
    """Every extension can register the node, and the first to load does."""
    global _native
    if _native is None:
        native.register_autograd_node(_NODE, _NODE_OUTPUTS, _run_backward)
        _native = native


def is_eager_without_grad() -> bool:
    """Paddle's own two functions for this would add 5% to a decoding step's host time."""
    tracer = global_var._dygraph_tracer_
    return tracer is not None and not (_has_grad() if _has_grad else tracer._has_grad)


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if is_grad_enabled():
        for tensor in tensors:  # Unlike `any`, this does not show in a decoding step's host time.
            if not getattr(tensor, "stop_gradient", True):  # The binding names a wrong type.
                return True
    return False


class _Spec(NamedTuple):
    shape: list[int]
    dtype: paddle.dtype
    place: object

    @classmethod
    def of(cls, tensor: Tensor) -> "_Spec":
        return cls(tensor.shape, tensor.dtype, tensor.place)

    def zeros(self) -> Tensor:
        return _C_ops.full(self.shape, 0, self.dtype, self.place)


class _Layout(NamedTuple):
    """Where a view lies in a run of memory that holds all its elements."""

    shape: list[int]
    strides: list[int]
    first_byte: int

    def view_of(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.strides, memory.offset + self.first_byte)


def _as_dense(tensor: Tensor) -> tuple[Tensor, _Layout | None]:
    tensor = tensor.detach()
    if (tensor.is_contiguous() and tensor.offset == 0) or 0 in tensor.shape or tensor.ndim == 0:
        return tensor, None
    shape, strides, size = tensor.shape, tensor.strides, tensor.element_size()
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    start = tensor.offset + sum(reach for reach in reaches if reach < 0) * size
    length = sum(map(abs, reaches)) + 1
    # Paddle can offload only what starts its allocation, which is worth up to twice the length.
    if start <= length * size:
        start, length = 0, length + start // size
    elif tensor.is_contiguous():
        return tensor, None
    # Paddle 2.6 can restride only what is contiguous, as a single element is.
    element = tensor[(0,) * len(shape)]
    memory = element.as_strided([length], [1], start)
    return memory, _Layout(shape, strides, tensor.offset - start)


class _Call:
    """What the backward of one call needs. It holds no tensor, but for a moment its gradients."""

    def __init__(self, backward: Backward, inputs: dict[int, Tensor], saved: Tensors) -> None:
        self.backward = backward
        self.inputs = {index: _Spec.of(tensor) for index, tensor in inputs.items()}
        self.is_saved = [tensor is not None for tensor in saved]
        self.layouts: list[_Layout | None] = []
        self.zeros_if_unused: list[_Spec | None] = []
        self.gradients: dict[int, Tensor] = {}

    def take_gradient(self, output: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not (gradient._is_initialized() or 0 in gradient.shape[1:]):
            return None
        self.gradients[output] = gradient
        return _native.taken(gradient)

    def run(self, memories: Sequence[Tensor]) -> list[Tensor]:
        given, self.gradients = self.gradients, {}
        gradients = [
            given[output] if output in given else spec and spec.zeros()
            for output, spec in enumerate(self.zeros_if_unused)
        ]
        views = (
            layout.view_of(memory) if layout else memory
            for memory, layout in zip(memories, self.layouts, strict=False)
        )
        saved = [next(views) if is_saved else None for is_saved in self.is_saved]
        results = self.backward(saved, gradients)
        # Paddle's own nodes crash on a gradient that is missing.
        return [
            spec.zeros() if results[index] is None else results[index]
            for index, spec in self.inputs.items()
        ]


def _run_backward(call: int, memories: Sequence[Tensor]) -> list[Tensor]:
    with paddle.set_grad_enabled(False), WithoutAmp():
        return _calls[call].run(memories)


def attach(
    backward: Backward,
    inputs: Tensors,
    saved: Tensors,
    outputs: Tensors,
    optional_gradients: Sequence[bool],
) -> list[Tensor | None]:
    """Returns the outputs as functions of the inputs, one of which must need a gradient.

    The gradient of an unused output is zeros, or None if it is optional. `backward` must hold no
    tensor.
    """
    trainable = {i: t for i, t in enumerate(inputs) if t is not None and not t.stop_gradient}
    call, stand_in = _Call(backward, trainable, saved), _native.stand_in
    _calls[id(call)] = call
    present = {index: output for index, output in enumerate(outputs) if output is not None}
    models = [stand_in(output) for output in present.values()]
    results: list[Tensor | None] = [None] * len(outputs)
    with WithoutAmp():
        dense = [_as_dense(tensor) for tensor in saved if tensor is not None]
        call.layouts = [layout for _, layout in dense]
        call.zeros_if_unused = [
            None if output is None or is_optional else _Spec.of(output)
            for output, is_optional in zip(outputs, optional_gradients, strict=True)
        ]
        memories = [memory for memory, _ in dense] or models  # Paddle takes no empty list.
        edges = run_registered(
            _NODE, [*map(stand_in, trainable.values())], memories, models, id(call)
        )
        for (index, output), edge in zip(present.items(), edges[: len(present)], strict=True):
            edge._register_grad_hook(partial(call.take_gradient, index))
            _native.take_history(output, edge)
            results[index] = _C_ops.transpose(output, [*range(output.ndim)])
    return results


def rebase(overwritten: Tensor, value: Tensor) -> None:
    """Tells autograd that a tensor now holds `value`, as Paddle's in-place operators do."""
    _native.take_history(overwritten, value)
