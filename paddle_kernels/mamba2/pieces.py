"""Cutting and joining the last axis of (batch, length, columns).

Paddle's own slices would each fill a whole gradient with zeros, and add those up.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor

from .._runtime.autograd import Tensors
from .._runtime.operator import Forward, Operator

Shapes = Sequence[Sequence[int]]  # Of each piece, after batch and length.


def _cut(shapes: Shapes, whole: Tensor) -> list[Tensor]:
    ends = [*accumulate(map(math.prod, shapes))]
    views = (whole[:, :, a:b] for a, b in zip([0, *ends], ends, strict=False))
    return [view.reshape([0, 0, *shape]) for view, shape in zip(views, shapes, strict=True)]


def _joined(pieces: Tensors) -> Tensor:
    flat = [piece.flatten(2) for piece in pieces if piece is not None]
    return paddle.concat(flat, -1) if len(flat) > 1 else flat[0]


class _Cut(Operator):
    """Takes the whole, and the shapes of up to three pieces."""

    input_count = 1

    def forward(self, *arguments: Any) -> Tensors:
        whole, shapes = arguments
        return _cut(shapes, whole)

    in_graph = forward

    def forward_for_backward(self, *arguments: Any) -> Forward:
        pieces = _cut(arguments[1], arguments[0].detach())
        return Forward(pieces, [], lambda _, given: [_joined(given)], [False] * len(pieces))


class _Join(Operator):
    """Takes a piece, and another or None."""

    input_count = 2

    def forward(self, *arguments: Any) -> Tensors:
        return [_joined(arguments)]

    in_graph = forward

    def forward_for_backward(self, *arguments: Any) -> Forward:
        pieces = [piece.detach() for piece in arguments if piece is not None]
        backward = partial(self._backward, [piece.shape[2:] for piece in pieces])
        return Forward([_joined(pieces)], [], backward, [False])

    @staticmethod
    def _backward(shapes: Shapes, _: Tensors, gradients: Tensors) -> Tensors:
        return _cut(shapes, gradients[0])


_cutting, _joining = _Cut(), _Join()


def cut(whole: Tensor, *shapes: Sequence[int]) -> Any:
    """Views of it."""
    return _cutting(whole, shapes)


def join(first: Tensor, second: Tensor | None = None) -> Tensor:
    return _joining(first, second)[0]
