"""Calls the operators that common/binding/graph.h registers, in both kinds of graph.

Distributed tensors come this way in eager mode too.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper

from .autograd import needs_gradient, run_registered

_TYPES = {"bool": bool, "int": int, "int64_t": int, "float": float}
_traced_operators: set[str] = set()


def is_learned(tensor: Tensor | None) -> bool:
    """Whether autograd or a graph may ask for the tensor's gradient."""
    if tensor is None or tensor.stop_gradient or not paddle.is_floating_point(tensor):
        return False
    # Paddle 2.6 says that gradients are off whenever it traces a graph.
    return not paddle.in_dynamic_mode() or needs_gradient([tensor])


def all_distributed(*tensors: Tensor | None) -> list[Any]:
    """Paddle may abort if an operator ran on dense tensors, and its gradient is distributed."""
    mesh = next(t for t in tensors if t is not None and t.is_dist()).process_mesh
    replicated = [paddle.distributed.Replicate()] * mesh.ndim

    def zero(dtype: paddle.dtype) -> Tensor:
        return paddle.distributed.shard_tensor(paddle.zeros([1], dtype), mesh, replicated)

    return [t if t is None or t.is_dist() else t + zero(t.dtype) for t in tensors]


@cache
def _keep_gradients_differentiable() -> None:
    """Paddle 3's graphs take a custom operator's gradients for constants, and so would drop a
    gradient penalty in silence. Marked as they are here, they lead to an error instead.
    """
    core = paddle.framework.core
    call_vjp = core.call_vjp

    def marking_ours(op: Any, *arguments: Any) -> Any:
        gradients = call_vjp(op, *arguments)
        if op.name() in _traced_operators:
            for gradient in (value for values in gradients for value in values):
                if gradient is not None:
                    gradient.stop_gradient = False
        return gradients

    core.call_vjp = marking_ours


def _with_gradient(tensor: Tensor) -> Tensor:
    """Paddle 2.6's graphs fail on a custom operator that is asked for only some gradients."""
    if not tensor.stop_gradient or paddle.is_integer(tensor):
        return tensor
    copy = paddle.assign(tensor)
    copy.stop_gradient = False
    return copy


def _append_to_program(
    schema: Any, inputs: dict[str, Tensor], values: dict[str, object]
) -> list[Tensor]:
    if not all(inputs[name].stop_gradient for name in schema.differentiable):
        inputs |= {name: _with_gradient(inputs[name]) for name in schema.differentiable}
    helper = LayerHelper(schema.name)
    named = zip(schema.registered_inputs, inputs.values(), strict=True)
    given = {name: tensor for name, tensor in named if tensor is not None}
    results = {name: helper.create_variable(dtype="float32") for name in schema.outputs}
    helper.append_op(type=schema.name, inputs=given, outputs=results, attrs=values)
    return list(results.values())


def call_registered(schema: Any, arguments: Sequence[Any]) -> list[Tensor]:
    inputs = dict(zip(schema.inputs, arguments, strict=False))
    presence: list[int] = [inputs[name] is not None for name in schema.with_placeholders]
    if schema.has_presence_mask:
        presence = [sum(is_present << bit for bit, is_present in enumerate(presence))]
    inputs |= {
        name: paddle.zeros([1], "float32")
        for name in schema.with_placeholders
        if inputs[name] is None
    }
    declared = (attribute.split(": ") for attribute in schema.registered_attributes)
    given = zip(declared, [*presence, *arguments[len(inputs) :]], strict=False)
    values = {name: _TYPES[kind](value) for (name, kind), value in given}
    if paddle.framework.in_pir_mode():
        _traced_operators.add(f"custom_op.{schema.name}")
        _keep_gradients_differentiable()
    if paddle.framework.in_dynamic_or_pir_mode():
        results = run_registered(schema.name, *inputs.values(), *values.values())
    else:
        results = _append_to_program(schema, inputs, values)
    # Paddle differentiates every output of a custom operator, even under no_grad.
    is_off = paddle.in_dynamic_mode() and not paddle.is_grad_enabled()
    for index, name in enumerate(schema.outputs):
        if is_off or name in schema.constants:
            results[index] = results[index].detach() if is_off else results[index]
            results[index].stop_gradient = True
    return results
