"""What each switch does to which layers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle.nn import Layer

from . import attention, families, loss, mamba, mask_builders, mlp, moe, norms, residuals, rotary
from .call import Call

# The extensions that each switch needs.
EXTENSIONS = {
    "norm": ("fused_ln",),
    "residual_norm": ("fused_ln",),
    "rope": ("fused_rope",),
    "attention": ("flash_attention", "gated"),
    "mlp": ("gated",),
    "moe": ("moe",),
    "loss": ("loss",),
    "mixer": (),  # Its rule applies only where PaddleNLP has found them.
}


@dataclass(frozen=True)
class Rule:
    """With `switch` on, layers of these classes run `forward(layer, ...)` in place of their own."""

    switch: str
    classes: type[Layer] | tuple[type[Layer], ...]
    forward: Callable[..., Any]

    def __post_init__(self) -> None:
        if self.switch not in EXTENSIONS:
            names = ", ".join(EXTENSIONS)
            raise ValueError(f"Rule: switch must be one of {names}, got {self.switch!r}")
        if not all(isinstance(c, type) and issubclass(c, Layer) for c in self.each_class):
            raise TypeError(f"Rule: classes must be subclasses of Layer, got {self.classes!r}")
        if not callable(self.forward):
            raise TypeError(f"Rule: forward must be a function, got {self.forward!r}")

    @property
    def each_class(self) -> tuple[type[Layer], ...]:
        return self.classes if isinstance(self.classes, tuple) else (self.classes,)


class LibraryRule(NamedTuple):
    switch: str
    kinds: Collection[str]
    apply: Callable[[Call], None]
    # Why a layer cannot be served. Asked by `patch`, and again at each call.
    obstacle: Callable[[Layer], str | None] = lambda _: None
    apply_in_graph: Callable[[Call], None] | None = None  # Sees no arguments, sets no attributes.
    is_listed: bool = True  # False if it only serves the layers within.


LIBRARY_RULES = (
    LibraryRule("norm", families.NORMS, norms.apply, norms.obstacle, norms.apply),
    LibraryRule("residual_norm", families.BLOCK_NORMS, residuals.apply, residuals.obstacle),
    LibraryRule("residual_norm", families.STACKS, residuals.apply_to_stack, is_listed=False),
    LibraryRule("rope", families.ROTATING, rotary.apply, rotary.obstacle, rotary.apply_in_graph),
    LibraryRule("attention", families.ATTENTIONS, attention.apply, attention.obstacle),
    LibraryRule("attention", families.MASK_BUILDERS, mask_builders.apply, is_listed=False),
    LibraryRule("mlp", families.MLPS, mlp.apply, mlp.obstacle),
    LibraryRule("moe", families.MOE_BLOCKS, moe.apply, moe.obstacle),
    LibraryRule("loss", families.LANGUAGE_MODELS, loss.apply, loss.obstacle),
    LibraryRule("mixer", families.MIXERS, mamba.apply, mamba.obstacle, mamba.apply_in_graph),
)
