"""`autocast`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Mode(NamedTuple):
    enabled: bool = True
    is_first_microbatch: bool | None = None


_mode: ContextVar[Mode | None] = ContextVar("fp8", default=None)


def current_mode() -> Mode:
    return _mode.get() or Mode()


@contextmanager
def autocast(enabled: bool = True, *, is_first_microbatch: bool | None = None) -> Iterator[None]:
    """Turns this package's FP8 layers off or on; outside any such context they are on.

    With `is_first_microbatch=True` they keep their weights' casts, and with False use those.
    """
    token = _mode.set(Mode(enabled, is_first_microbatch))
    try:
        yield
    finally:
        _mode.reset(token)
