"""What an FP8 product remembers between calls: its amax history, and its weight's casts."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer, functional

from .._runtime.loading import native
from .._runtime.translation import untranslated
from .mode import current_mode
from .operator import Plan, planned_linear
from .prologue import NO_PROLOGUE, Prologue
from .quantized import Casts, cast, index_among
from .recipes import RECIPES
from .replay import decided


def check_settings(op: str, recipe: str, history_length: int) -> None:
    index_among(op, "recipe", recipe, tuple(RECIPES))
    if not isinstance(history_length, int) or history_length < 1:
        raise ValueError(f"{op}: history_length must be a positive integer, got {history_length!r}")


class Product(Layer):
    """x @ weight + bias for its owner's weight. Its buffers' names end in their version."""

    def __init__(self, recipe: str, history_length: int, group: Any, place: Any) -> None:
        super().__init__()
        check_settings("fp8", recipe, history_length)
        self.recipe, self.group = recipe, group
        self._kept_weight: Casts | None = None
        self._has_history = False
        if recipe == "delayed":  # For the input, and for the output's gradient.
            history, scales = (
                paddle.zeros([history_length, 2], "float32"),
                paddle.ones([2], "float32"),
            )
            self.register_buffer("amax_history_v1", history._copy_to(place, True))
            self.register_buffer("scales_v1", scales._copy_to(place, True))

    @untranslated
    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        is_first_microbatch: bool | None,
        prologue: Prologue = NO_PROLOGUE,
    ) -> Tensor:
        if (plan := self.plan(weight, is_first_microbatch)) is None:
            return functional.linear(prologue.applied(x), weight, bias)
        return planned_linear(x, weight, bias, plan, prologue)

    def plan(self, weight: Tensor, is_first_microbatch: bool | None = None) -> Plan | None:
        """For one call. There is none while FP8 is off."""
        plan, is_repeated = decided(self, lambda: self._new_plan(weight, is_first_microbatch))
        if plan is not None and is_repeated:  # The input's amax is on record.
            return plan._replace(amaxes=(None, plan.amaxes[1]))
        return plan

    def _new_plan(self, weight: Tensor, is_first_microbatch: bool | None) -> Plan | None:
        mode, is_delayed = current_mode(), self.recipe == "delayed" and self.training
        if not mode.enabled:
            self._kept_weight = None
            return None
        if not paddle.in_dynamic_mode():
            if is_delayed:
                raise NotImplementedError("fp8: training with delayed scaling needs eager mode")
            return Plan(self.recipe)
        is_first = mode.is_first_microbatch if is_first_microbatch is None else is_first_microbatch
        if is_first is None:
            self._kept_weight = None
        elif is_first or self._kept_weight is None:
            self._kept_weight = cast(weight, RECIPES[self.recipe].weight, True, True)
        plan = Plan(self.recipe, self._kept_weight)
        return self._with_delayed_scales(plan) if is_delayed else plan

    def _with_delayed_scales(self, plan: Plan) -> Plan:
        history, scales = self.amax_history_v1, self.scales_v1
        if self.group is not None:
            latest = history[0].clone()
            paddle.distributed.all_reduce(latest, paddle.distributed.ReduceOp.MAX, self.group)
            history[0] = latest
        native("fp8").advance(history, scales)
        # Until both have a history, a scale of 1 would flush small gradients to zero.
        self._has_history = self._has_history or bool(history.numpy().max(0).min() > 0)
        plan = plan._replace(amaxes=(history[0, 0], history[0, 1]))
        now = scales.clone()
        return plan._replace(scales=(now[0], now[1])) if self._has_history else plan

    def _apply(self, change: Callable[..., Tensor], *arguments: Any, **options: Any) -> None:
        """`to(dtype=...)` and AMP O2 would cast the history."""

        def keeping_dtype(tensor: Tensor, device: Any, _: Any, *others: Any) -> Tensor:
            return change(tensor, device, None, *others)

        self._kept_weight = None
        super()._apply(keeping_dtype, *arguments, **options)

    def extra_repr(self) -> str:
        return self.recipe
