"""One call of a patched layer's `forward`, which the rules change before it runs."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from paddle.nn import Layer

from .stock import kind_of_class


class View:
    """Stands for an object, with some attributes replaced."""

    def __init__(self, original: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        setattr(self._original, name, value)


@cache
def _positions(forward: Callable[..., Any]) -> dict[str, int]:
    parameters = list(inspect.signature(forward).parameters)[1:]
    return {name: index for index, name in enumerate(parameters)}


class Call:
    """The layer's own code runs with `names` among its globals and `attributes` on its `self`.

    Neither the module nor the layer changes, so other models and other threads see nothing of it.
    """

    def __init__(self, layer: Layer, owner: Any, /, *arguments: Any, **keywords: Any) -> None:
        self.layer, self.kind, self.stock = layer, kind_of_class(owner), owner.forward
        self.arguments, self.keywords = list(arguments), keywords
        self.names: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.replacement: Callable[..., Any] | None = None  # Runs in place of its own code.
        self.finish: Callable[[Any], Any] | None = None  # Changes the result.

    @property
    def input_name(self) -> str:
        return next(iter(_positions(self.stock)))

    @property
    def input(self) -> Any:
        return self.arguments[0] if self.arguments else self.keywords.get(self.input_name)

    def get(self, name: str) -> Any:
        """None if the argument was not given."""
        index = _positions(self.stock).get(name, len(self.arguments))
        return self.arguments[index] if index < len(self.arguments) else self.keywords.get(name)

    def set(self, name: str, value: Any) -> None:
        if (index := _positions(self.stock)[name]) < len(self.arguments):
            self.arguments[index] = value
        else:
            self.keywords[name] = value

    def function(self) -> Callable[..., Any]:
        stock = self.stock
        if self.replacement or not self.names:
            return self.replacement or stock
        # Copied for each call, so that a later change to the module counts.
        names = stock.__globals__ | self.names
        copy = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        copy.__kwdefaults__ = stock.__kwdefaults__
        return copy

    def run(self) -> Any:
        layer = self.layer
        if self.attributes:  # Sublayers too, since Paddle is slow to look them up.
            layer = View(layer, **{**layer._sub_layers, **self.attributes})
        result = self.function()(layer, *self.arguments, **self.keywords)
        return self.finish(result) if self.finish else result
