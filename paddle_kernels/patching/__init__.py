"""Switches a model that is already built to our operators.

A layer keeps its class, parameters and hooks, and gets a `forward` of its own. So other models of
the same class are not affected.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from paddle.nn import Layer

from .._runtime.loading import require
from . import norms, residuals, rotary
from .families import ATTENTIONS, BLOCK_NORMS, NORMS, STACKS, family_of, given_forward, kind_of


@dataclass
class Patched:
    """The names of the layers that `patch` changed, for each switch."""

    family: str | None  # None for a model that it does not know.
    norm: list[str] = field(default_factory=list)
    residual_norm: list[str] = field(default_factory=list)
    rope: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"{self.family or 'Unknown model'}: {len(self.norm)} norms, {len(self.residual_norm)} "
            f"blocks with fused residuals, {len(self.rope)} rotary embeddings"
        )


def patch(
    model: Layer, *, norm: bool = True, residual_norm: bool = True, rope: bool = True
) -> Patched:
    """Switches a PaddleNLP Llama, Qwen2, Gemma, GPT, Mamba or Jamba, in place.

    `norm` switches its norm layers, `residual_norm` fuses the residual additions into the norms
    that follow them, and `rope` switches the rotary embedding. Any other model gets its
    `paddle.nn.LayerNorm` layers switched, and a warning.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"patch: model must be a paddle.nn.Layer, got {type(model).__name__}")
    layers = dict(model.named_sublayers(include_self=True))
    patched = Patched(next(filter(None, map(family_of, layers.values())), None))
    forwards: dict[Layer, Callable[..., Any]] = {}

    def plan(layer: Layer, forward: Callable[..., Any], replaces: object = None) -> bool:
        """Any other `forward` that the layer was given earlier, by us or by others, stays."""
        is_free = given_forward(layer) in (None, replaces)
        if is_free:
            forwards[layer] = forward
        return is_free

    for name, layer in layers.items():
        kind = kind_of(layer)
        if norm and kind in NORMS and plan(layer, norms.forward, norms.forward_with_residual):
            patched.norm.append(name)
        elif rope and kind in ATTENTIONS and rotary.applies_to(layer):
            if plan(layer, rotary.forward_of(layer)):
                patched.rope.append(name)
        elif residual_norm and kind in BLOCK_NORMS and residuals.applies_to(layer):
            if plan(layer, residuals.block_forward):
                patched.residual_norm.append(name)
                for own in residuals.norms_of(layer):
                    plan(own, norms.forward_with_residual)
        elif residual_norm and kind in STACKS:
            plan(layer, residuals.stack_forward_of(layer))

    # Before any change, so that a missing extension leaves the model as it was.
    if patched.norm or patched.residual_norm:
        require("fused_ln")
    if patched.rope:
        require("fused_rope")
    for layer, forward in forwards.items():
        layer.forward = MethodType(forward, layer)
    for name in patched.rope:
        layers[name].use_fused_rope = False  # Or it would call Paddle's.
    if patched.family is None:
        warnings.warn(
            f"patch: {type(model).__name__} is not a model that paddle_kernels knows, so only "
            f"its standard norm layers were switched ({len(patched.norm)})",
            stacklevel=2,
        )
    return patched
