"""Plain linear layers in training, with the work around their products folded into them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from .._runtime.amp import amp_dtype
from .._runtime.autograd import Tensors, needs_gradient
from .._runtime.loading import native
from .._runtime.operator import Forward, Operator
from .stock import is_plain_fp8_linear, is_plain_linear


def can_bypass(linear: Any, x: Tensor) -> bool:
    """Whether we may do its product ourselves, which pays only if x needs a gradient."""
    if not needs_gradient([x]) or not is_plain_linear(linear) or 0 in x.shape:
        return False
    dtypes = {
        amp_dtype() or x.dtype,
        *(p.dtype for p in (linear.weight, linear.bias) if p is not None),
    }
    return dtypes == {x.dtype} and not linear.weight.is_dist()


def _as_output(y: Tensor, linear: Layer, x: Tensor) -> Tensor:
    y = y.reshape([*x.shape[:-1], -1])
    return y if linear.bias is None else y + linear.bias


def share_input(x: Tensor, layer: Layer, names: Sequence[str]) -> dict[str, Callable[..., Tensor]]:
    """Stand-ins for the named projections of x, which add up x's gradient within their products.

    There are none unless all can be bypassed.
    """
    linears = [layer._sub_layers.get(name) for name in names]
    if all(can_bypass(linear, x) for linear in linears):
        weights = [linear.weight for linear in linears] + [None] * (3 - len(linears))
        products = _shared_input(x.reshape([-1, x.shape[-1]]), *weights)
        outputs = [_as_output(y, linear, x) for y, linear in zip(products, linears, strict=True)]
    elif needs_gradient([x]) and all(map(is_plain_fp8_linear, linears)):
        outputs = linears[0]._of_shared_input(x, linears)
    else:
        return {}
    return {name: partial(lambda y, _: y, y) for name, y in zip(names, outputs, strict=True)}


def project_gated(linear: Layer, gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    """linear(activation(gate) * up), whose backward works the product's input out again."""
    rows = [None if t is None else t.reshape([-1, t.shape[-1]]) for t in (gate, up)]
    (y,) = _gated_projection(*rows, linear.weight, activation)
    return _as_output(y, linear, gate)


class _SharedInput(Operator):
    """Takes x and three weights, of which the last may be None."""

    input_count = 4

    def forward_for_backward(self, *arguments: Any) -> Forward:
        x, *weights = (tensor for tensor in arguments if tensor is not None)
        trains = [not weight.stop_gradient for weight in weights]
        outputs = [paddle.matmul(x, weight) for weight in weights]
        saved = [x if any(trains) else None, *weights]
        return Forward(outputs, saved, partial(self._backward, trains), [False] * len(weights))

    @staticmethod
    def _backward(trains: Sequence[bool], saved: Tensors, gradients: Tensors) -> Tensors:
        x, *weights = saved
        dx = paddle.matmul(gradients[0], weights[0], False, True)
        for dy, weight in zip(gradients[1:], weights[1:], strict=True):
            if not native("gated").try_add_product(dx, dy, weight, True):
                dx = dx + paddle.matmul(dy, weight, False, True)
        pairs = zip(gradients, trains, strict=True)
        return [
            dx,
            *(paddle.matmul(x, dy, True) if is_trained else None for dy, is_trained in pairs),
        ]


class _GatedProjection(Operator):
    """Takes gate, up or None, the weight and the activation's code."""

    input_count = 3

    def forward_for_backward(self, *arguments: Any) -> Forward:
        gate, up, weight, activation = arguments
        kernels = native("gated")
        if up is None:
            (y,) = kernels.gated_halves.forward(gate, activation)
        else:
            (y,) = kernels.gated.forward(gate, up, activation)
        backward = partial(self._backward, activation, not weight.stop_gradient)
        return Forward([paddle.matmul(y, weight)], [gate, up, weight], backward, [False])

    @staticmethod
    def _backward(activation: int, trains: bool, saved: Tensors, gradients: Tensors) -> Tensors:
        (gate, up, weight), (dout,) = saved, gradients
        dy_then_y = paddle.matmul(dout, weight, False, True)
        dgate, dup = native("gated").backward_leaving_y(gate, up, dy_then_y, activation)
        return [dgate, dup, paddle.matmul(dy_then_y, dout, True) if trains else None]


_shared_input, _gated_projection = _SharedInput(), _GatedProjection()
