"""Calls operators that are registered with Paddle, in eager mode and in both kinds of graph."""

from collections.abc import Collection, Mapping, Sequence

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper

from ._autograd import needs_gradient

# Paddle 3 has one entry for eager mode and its new graphs; Paddle 2.6 has the eager one alone.
_run = getattr(paddle._C_ops, "_run_custom_op", paddle.base.core.eager._run_custom_op)


@paddle.jit.not_to_static
def runs_directly(*tensors: Tensor) -> bool:
    """Whether neither a graph nor autograd needs to see the call."""
    return paddle.in_dynamic_mode() and not needs_gradient(tensors)


def _run_now(name: str, *arguments: object) -> list[Tensor]:
    try:
        results = _run(name, *arguments)
    except OSError as error:  # Paddle's type for whatever a custom operator throws.
        if not str(error).startswith(f"{name}: "):
            raise
        kind = RuntimeError if "the kernel failed" in str(error) else ValueError
        raise kind(str(error)) from None
    # Paddle builds the graph of a custom operator even under no_grad.
    if results[0].stop_gradient or paddle.is_grad_enabled() or not paddle.in_dynamic_mode():
        return results
    return [result.detach() for result in results]


def or_placeholder(tensor: Tensor | None) -> Tensor:
    """For an optional input that has a gradient; see common/placeholder.h."""
    return paddle.zeros([1], "float32") if tensor is None else tensor


def _with_gradient(tensor: Tensor) -> Tensor:
    """Paddle 2.6's graphs fail on a custom operator that is asked for only some gradients."""
    if not tensor.stop_gradient or paddle.is_integer(tensor):
        return tensor
    copy = paddle.assign(tensor)
    copy.stop_gradient = False
    return copy


@paddle.jit.not_to_static
def run_operator(
    name: str,
    inputs: Mapping[str, Tensor | None],
    attributes: Mapping[str, object],
    outputs: Sequence[str],
    differentiable: Collection[str] | None = None,
) -> list[Tensor]:
    """Inputs and attributes must be in their registered order.

    `differentiable` names the inputs that have a gradient, if not all the required ones do.
    """
    if paddle.framework.in_dynamic_or_pir_mode():
        return _run_now(name, *inputs.values(), *attributes.values())
    helper = LayerHelper(name)
    results = {output: helper.create_variable(dtype="float32") for output in outputs}
    given = {key: tensor for key, tensor in inputs.items() if tensor is not None}
    names = differentiable or [key for key in given if not key.endswith("@OPTIONAL")]
    if not all(given[key].stop_gradient for key in names):
        given |= {key: _with_gradient(given[key]) for key in names}
    helper.append_op(type=name, inputs=given, outputs=results, attrs=attributes)
    return list(results.values())
