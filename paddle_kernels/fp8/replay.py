"""Gives a forward that `recompute` repeats the decisions of the first one.

Paddle restores only AMP and random numbers for it. So the decisions are kept on an object that both
of its passes have among their local variables, which is found on the call stack.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

Decision = TypeVar("Decision")

_FILES = ("recompute.py", "recompute_hybrid.py")
# For each function of those: that object's name, and whether it repeats a forward.
_FUNCTIONS = {
    "forward": ("ctx", False),
    "backward": ("ctx", True),
    "_recompute_without_reentrant": ("storage", False),
    "unpack": ("storage", True),
}


def decided(owner: object, decide: Callable[[], Decision]) -> tuple[Decision, bool]:
    """The decision, and whether it is a repeated one."""
    waiting, repeated = [], None
    for records, is_repeating in _recomputations():
        own = records.setdefault(id(owner), deque())
        if is_repeating:
            repeated = own
            break
        waiting.append(own)
    if repeated:
        decision = repeated[0]
        repeated.rotate(-1)  # A retained graph may be repeated again.
    else:
        decision = decide()
    for own in waiting:
        own.append(decision)
    return decision, bool(repeated)


def _recomputations() -> Iterator[tuple[dict[int, deque[Any]], bool]]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name in _FUNCTIONS and code.co_filename.endswith(_FILES):
            name, is_repeating = _FUNCTIONS[code.co_name]
            if (shared := frame.f_locals.get(name)) is not None:
                yield vars(shared).setdefault("_paddle_kernels_fp8", {}), is_repeating
        frame = frame.f_back
