"""Keeps our Python from `to_static` with graph breaks, whose translator cannot follow all of it."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import paddle

Function = TypeVar("Function", bound=Callable[..., Any])
# Sets the translator, and returns the one before. The translator itself breaks the graph at it.
set_translator = paddle.framework.core.set_eval_frame

paddle.framework.core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[1]}/",))


class Opaque:
    """For a public dataclass: from Paddle 3.2, the translator finds no methods on a plain one."""


def untranslated(function: Function) -> Function:
    """A whole graph traces the function as it is. One with breaks runs it eagerly."""

    @wraps(paddle.jit.not_to_static(function))
    def call(*arguments: object, **keywords: object) -> object:
        translator = set_translator(None)
        try:
            return function(*arguments, **keywords)
        finally:
            set_translator(translator)

    return cast(Function, paddle.jit.not_to_static(call))
