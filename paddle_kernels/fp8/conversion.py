"""Switching a whole model."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from paddle.nn import Layer

from ..patching import linears
from .layers import HISTORY_LENGTH, Linear
from .state import Product, check_settings

# `patch` serves only plain experts.
SKIPPED = (*linears.SKIPPED, "experts")


@dataclass
class Converted:
    """What `convert` did."""

    layers: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)  # Each linear layer's reason.

    def __str__(self) -> str:
        return f"{len(self.layers)} layers in FP8" + linears.summary_of(self.left_alone)


def convert(
    model: Layer,
    recipe: str = "current",
    skip: Collection[str] = SKIPPED,
    *,
    history_length: int = HISTORY_LENGTH,
    group: Any = None,
) -> Converted:
    """Turns the model's linear layers into `fp8.Linear`, in place, with the same parameters.

    One that is converted already gets this recipe, and an empty history.
    """
    check_settings("fp8.convert", recipe, history_length)
    result = Converted()
    for name, reason in linears.obstacles("fp8.convert", model, skip, also=Linear).items():
        if reason:
            result.left_alone[name] = reason
            continue
        layer = linears.layer_at(model, name)
        layer.__class__ = Linear
        layer.fp8 = Product(recipe, history_length, group, layer.weight.place)
        layer.fp8.training = layer.training
        result.layers.append(name)
    return result
