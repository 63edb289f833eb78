"""x @ weight + bias, with all three products in FP8."""

from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._runtime.amp import amp_dtype, as_dtype
from .._runtime.autograd import Tensors
from .._runtime.loading import native
from .._runtime.operator import Forward, KernelOperator, Operator
from .quantized import Casts, cast, times_transposed
from .recipes import RECIPES

_registered = KernelOperator("fp8", "linear")


class Plan(NamedTuple):
    """All that decides one call's casts."""

    recipe: str
    weight: Casts | None = None  # If it has been cast already.
    scales: tuple[Tensor | None, ...] = (None, None)  # Of x and dy. None is from their own amax.
    amaxes: tuple[Tensor | None, ...] = (None, None)  # Where to record those.


class _Linear(Operator):
    """Takes x, the weight, the bias, the result's dtype or None, and a `Plan`."""

    input_count = 3

    def forward(self, *arguments: Any) -> Tensors:
        native("fp8").check_linear(*arguments[:3])
        return self._forward(*arguments)[:1]

    def forward_for_backward(self, *arguments: Any) -> Forward:
        x, weight, bias, dtype, plan = arguments
        native("fp8").check_linear(x, weight, bias)
        y, kept_x, kept_weight = self._forward(
            x, weight, bias, dtype, plan, not weight.stop_gradient, not x.stop_gradient
        )
        saved = [
            tensor
            for kept in (kept_x, kept_weight)
            for tensor in ((kept.data, kept.inverse_scales) if kept else (None, None))
        ]
        trained_bias = None if bias is None or bias.stop_gradient else bias
        backward = partial(self._backward, plan._replace(weight=None), x.dtype, weight.dtype)
        return Forward([y], [*saved, trained_bias], backward, [False])

    def in_graph(self, *arguments: Any) -> Tensors:
        x, weight, bias, dtype, plan = arguments
        (y,) = _registered.in_graph(x, weight, bias, plan.recipe == "blockwise")
        return [as_dtype(y, dtype or x.dtype)]

    @staticmethod
    def _forward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: paddle.dtype | None,
        plan: Plan,
        keeps_x: bool = False,
        keeps_weight: bool = False,
    ) -> tuple[Any, ...]:
        recipe = RECIPES[plan.recipe]
        inputs = cast(x, recipe.input, True, keeps_x, scale=plan.scales[0], amax=plan.amaxes[0])
        weights = plan.weight or cast(weight, recipe.weight, keeps_weight, True)
        y = times_transposed(inputs.plain, weights.transposed, dtype or x.dtype, bias)
        return y, inputs.transposed, weights.plain if keeps_weight else None

    @staticmethod
    def _backward(
        plan: Plan,
        x_dtype: paddle.dtype,
        weight_dtype: paddle.dtype,
        saved: Tensors,
        gradients: Tensors,
    ) -> Tensors:
        recipe = RECIPES[plan.recipe]
        x, weight = recipe.input.around(*saved[:2]), recipe.weight.around(*saved[2:4])
        options: Any = {"scale": plan.scales[1], "amax": plan.amaxes[1], "sums_like": saved[4]}
        dy = cast(gradients[0], recipe.gradient, bool(weight), bool(x), **options)
        return [
            weight and times_transposed(dy.plain, weight, x_dtype),
            x and times_transposed(x, dy.transposed, weight_dtype),
            dy.sums,
        ]


_linear = _Linear()


def planned_linear(x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    """AMP decides the result's dtype, and casts nothing."""
    return _linear(x, weight, bias, amp_dtype(), plan)[0]
