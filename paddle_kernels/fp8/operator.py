"""x @ weight + bias, with all three products in FP8."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._runtime.amp import amp_dtype, as_dtype
from .._runtime.autograd import Tensors
from .._runtime.loading import native
from .._runtime.operator import Forward, KernelOperator, Operator
from .prologue import NO_PROLOGUE, Prologue
from .quantized import Casts, cast, times_transposed
from .recipes import RECIPES

_registered = KernelOperator("fp8", "linear")


class Plan(NamedTuple):
    """All that decides one call's casts."""

    recipe: str
    weight: Casts | None = None  # If it has been cast already.
    scales: tuple[Tensor | None, ...] = (None, None)  # Of x and dy. None is from their own amax.
    amaxes: tuple[Tensor | None, ...] = (None, None)  # Where to record those.
    input: Casts | None = None  # If it has been cast already.


class _Linear(Operator):
    """Takes x, the weight, the bias, a `Prologue`'s fields, a dtype for y or None, and a `Plan`."""

    input_count = 5

    def forward(self, *arguments: Any) -> Tensors:
        x, weight, bias, *fields, dtype, plan = arguments
        prologue = Prologue(*fields)
        native("fp8").check_linear(x, weight, bias, prologue.is_gated)
        return self._forward(x, weight, bias, prologue, dtype, plan)[:1]

    def forward_for_backward(self, *arguments: Any) -> Forward:
        x, weight, bias, *fields, dtype, plan = arguments
        prologue = Prologue(*fields)
        native("fp8").check_linear(x, weight, bias, prologue.is_gated)
        needs_dx = any(t is not None and not t.stop_gradient for t in (x, *prologue[:2]))
        y, inputs, kept_weight = self._forward(
            x, weight, bias, prologue, dtype, plan, not weight.stop_gradient, needs_dx
        )
        saved = [
            tensor
            for kept in (inputs.transposed, kept_weight)
            for tensor in ((kept.data, kept.inverse_scales) if kept else (None, None))
        ]
        trained_bias = None if bias is None or bias.stop_gradient else bias
        has_prologue = prologue.weight is not None or prologue.is_gated
        saved += [trained_bias, x if has_prologue and needs_dx else None]
        saved += [*prologue[:2], *inputs.statistics]
        settings = plan._replace(weight=None, input=None), prologue[2:], x.dtype, weight.dtype
        return Forward([y], saved, partial(self._backward, *settings), [False])

    def in_graph(self, *arguments: Any) -> Tensors:
        x, weight, bias, *_, dtype, plan = arguments
        (y,) = _registered.in_graph(x, weight, bias, plan.recipe == "blockwise")
        return [as_dtype(y, dtype or x.dtype)]

    @staticmethod
    def _forward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        prologue: Prologue,
        dtype: paddle.dtype | None,
        plan: Plan,
        keeps_x: bool = False,
        keeps_weight: bool = False,
    ) -> tuple[Any, ...]:
        recipe = RECIPES[plan.recipe]
        options: Any = {"scale": plan.scales[0], "amax": plan.amaxes[0], "prologue": prologue}
        inputs = plan.input or cast(x, recipe.input, True, keeps_x, **options)
        inputs = inputs if keeps_x else inputs._replace(transposed=None)
        weights = plan.weight or cast(weight, recipe.weight, keeps_weight, True)
        y = times_transposed(inputs.plain, weights.transposed, dtype or x.dtype, bias)
        return y, inputs, weights.plain if keeps_weight else None

    @staticmethod
    def _backward(
        plan: Plan,
        prologue_options: tuple[Any, ...],
        x_dtype: paddle.dtype,
        weight_dtype: paddle.dtype,
        saved: Tensors,
        gradients: Tensors,
        earlier_dx: Tensor | None = None,
    ) -> Tensors:
        recipe = RECIPES[plan.recipe]
        inputs, weight = recipe.input.around(*saved[:2]), recipe.weight.around(*saved[2:4])
        bias, x, norm_weight, norm_bias, *statistics = saved[4:]
        options: Any = {"scale": plan.scales[1], "amax": plan.amaxes[1], "sums_like": bias}
        dy = cast(gradients[0], recipe.gradient, bool(weight), bool(inputs), **options)
        dx = weight and times_transposed(dy.plain, weight, x_dtype, sums=earlier_dx)
        of_norm: list[Tensor | None] = [None, None]
        if x is not None:
            prologue = Prologue(norm_weight, norm_bias, *prologue_options)
            dx, *of_norm = prologue.gradients(x, statistics, dx)
        dweight = inputs and times_transposed(inputs, dy.transposed, weight_dtype)
        return [dx, dweight, dy.sums, *of_norm]


class _SharedInput(Operator):
    """Takes x, three weights each with its bias, a dtype, and a `Plan` for each weight that is not
    None. The products share x's cast, and add up its gradient themselves."""

    input_count = 7

    def forward_for_backward(self, *arguments: Any) -> Forward:
        x, *parameters, dtype, plans = arguments
        weights, biases = parameters[: 2 * len(plans) : 2], parameters[1::2]
        recipe = plans[0].recipe
        # With delayed scaling, each layer has a scale of its own.
        if recipe != "delayed" and all(plan.recipe == recipe for plan in plans):
            trains = any(not weight.stop_gradient for weight in weights)
            inputs = cast(x, RECIPES[recipe].input, True, trains)
            plans = [plan._replace(input=inputs) for plan in plans]
        parts = [
            _linear.forward_for_backward(x, weight, bias, *NO_PROLOGUE, dtype, plan)
            for weight, bias, plan in zip(weights, biases, plans, strict=False)
        ]
        backward = partial(self._backward, [part.backward for part in parts])
        saved = [tensor for part in parts for tensor in part.saved]
        return Forward([part.outputs[0] for part in parts], saved, backward, [False] * len(parts))

    @staticmethod
    def _backward(parts: Sequence[Any], saved: Tensors, gradients: Tensors) -> Tensors:
        dx, of_parameters, count = None, [], len(saved) // len(parts)
        for index, (backward, dy) in enumerate(zip(parts, gradients, strict=True)):
            dx, dweight, dbias, *_ = backward(saved[index * count :][:count], [dy], dx)
            of_parameters += [dweight, dbias]
        return [dx, *of_parameters]


_linear, _shared_input = _Linear(), _SharedInput()


def planned_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, prologue: Prologue = NO_PROLOGUE
) -> Tensor:
    """AMP decides the result's dtype, and casts nothing."""
    if not (paddle.in_dynamic_mode() and prologue.fuses(x)):
        x, prologue = prologue.applied(x), NO_PROLOGUE
    return _linear(x, weight, bias, *prologue, amp_dtype(), plan)[0]


def planned_linears(x: Tensor, layers: Sequence[Any], plans: Sequence[Plan]) -> Tensors:
    """Up to three layers' products of one x, which needs a gradient."""
    parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    parameters += [None] * (_shared_input.input_count - 1 - len(parameters))
    return _shared_input(x, *parameters, amp_dtype(), plans)
