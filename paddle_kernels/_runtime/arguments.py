"""Checks a public function's arguments against its annotations."""

import inspect
from collections.abc import Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType
from typing import Any, cast, get_args, get_origin

import paddle
from paddle import Tensor, in_dynamic_mode

from .translation import Function, set_translator

TENSOR_TYPES = (Tensor, paddle.static.Variable, getattr(paddle.pir, "Value", ()))
_KINDS: dict[type, tuple[Any, str]] = {
    Tensor: (TENSOR_TYPES, "a tensor"),
    float: (Real, "a number"),
    int: (Integral, "an integer"),
}


class MissingArgumentError(TypeError, ValueError):
    """None for a required argument, which callers may catch as either."""


def _check(op: str, name: str, value: object, annotation: Any) -> None:
    allowed = (get_origin(annotation) is not tuple and get_args(annotation)) or (annotation,)
    if allowed[0] not in _KINDS or (value is None and NoneType in allowed):
        return
    if isinstance(value, tuple | list) and any(get_origin(kind) is Sequence for kind in allowed):
        for item in value if Sequence[Tensor] in allowed else ():
            _check(op, f"each item of {name}", item, Tensor)
        return
    types, expected = _KINDS[allowed[0]]
    if not isinstance(value, types):
        error = MissingArgumentError if value is None else TypeError
        raise error(f"{op}: {name} must be {expected}, got {type(value).__name__}") from None


def require_dense(op: str, arguments: dict[str, object]) -> None:
    """Comes before any of Paddle's operators, which on 2.6 may crash on a distributed tensor."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and in_dynamic_mode() and value.is_dist():
            raise NotImplementedError(f"{op}: {name} must be a dense tensor, got a distributed one")


def public(function: Function) -> Function:
    """Marks an operator's function: it is `untranslated`, and a wrong type is named.

    In eager mode the types are checked only after a failure, so that a good call pays nothing.
    """
    signature = inspect.signature(function)

    def check(arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _check(function.__name__, name, value, signature.parameters[name].annotation)

    @wraps(paddle.jit.not_to_static(function))
    def call(*arguments: object, **keywords: object) -> object:
        if not in_dynamic_mode():
            check(arguments, keywords)
        translator = set_translator(None)  # A second wrapper would cost more host time.
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError, AttributeError):
            check(arguments, keywords)
            raise
        finally:
            if translator is not None:
                set_translator(translator)

    return cast(Function, paddle.jit.not_to_static(call))


def public_in_eager_mode(function: Function) -> Function:
    """For one that hands all its tensors straight to a binding, which checks them in less time."""
    return cast(Function, paddle.jit.not_to_static(function))
