"""Routes a patched layer's `forward` to its rules.

The layer holds only a `Switched`, which refers to no layer. A bound method would be a reference
cycle, would not pickle, and would be missed by the `super().forward` of a pipeline's layer.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from paddle import in_dynamic_mode
from paddle.nn import Layer

from .._runtime.translation import set_translator
from .call import Call
from .rules import LIBRARY_RULES, Rule
from .stock import STATE, kind_of_class

_PICKLE_VERSION = 1


class Switched:
    """The switches that are on in one layer, and the user's rule if that is what serves it."""

    def __init__(self, owner: Any, switches: tuple[str, ...], rule: Rule | None = None) -> None:
        self.owner, self.switches, self.rule = owner, switches, rule
        kind = kind_of_class(owner)
        self.steps = [r for r in LIBRARY_RULES if r.switch in switches and kind in r.kinds]
        if not isinstance(vars(owner)["forward"], _Forward):
            # Past PaddleNLP's metaclass, which takes only functions.
            type.__setattr__(owner, "forward", _Forward(owner))

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (_PICKLE_VERSION, self.owner, self.switches, self.rule)


def restore(version: int, *fields: Any) -> Switched:
    """Pickles name this function."""
    if version != _PICKLE_VERSION:
        raise ValueError(f"the model was patched by a newer paddle_kernels (format {version})")
    return Switched(*fields)


class _Forward:
    """Takes the place of a class's `forward`, and gives that to all but the patched layers."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.stock = owner, owner.forward
        self.patched = self._patched()

    def __get__(self, layer: Layer | None, _: type | None = None) -> Any:
        state = None if layer is None else vars(layer).get(STATE)
        if state is None or state.owner is not self.owner:
            return self.stock.__get__(layer, self.owner)
        if state.rule:
            return MethodType(state.rule.forward, layer)
        return MethodType(self.patched if in_dynamic_mode() else self._in_graph(layer), layer)

    def _patched(self) -> Callable[..., Any]:
        owner, stock = self.owner, self.stock

        @wraps(stock)
        def forward(layer: Layer, /, *arguments: Any, **keywords: Any) -> Any:
            state = vars(layer).get(STATE)
            if state is None or owner.forward is not stock or not in_dynamic_mode():
                return stock(layer, *arguments, **keywords)
            # `to_static` with graph breaks cannot follow a `View`, so it is paused.
            translator = set_translator(None)
            try:
                call = Call(layer, owner, *arguments, **keywords)
                for step in state.steps:
                    if not step.obstacle(layer):
                        step.apply(call)
                return call.run()
            finally:
                set_translator(translator)

        # PaddleNLP drops the keywords that it does not find in a model's signature.
        vars(forward)["__signature__"] = inspect.signature(stock)
        return forward

    def _in_graph(self, layer: Layer) -> Callable[..., Any]:
        call = Call(layer, self.owner)
        for step in vars(layer)[STATE].steps:
            if step.apply_in_graph and not step.obstacle(layer):
                step.apply_in_graph(call)
        return call.function()
