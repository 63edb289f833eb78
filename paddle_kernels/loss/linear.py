"""The head and the loss, a chunk of tokens at a time. ops/loss/README.md gives the reasons."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from .._runtime.amp import WithoutAmp, as_dtype
from .._runtime.autograd import Tensors
from .._runtime.loading import native
from .._runtime.operator import Forward, Operator
from .criterion import Criterion

_NAMES = ("x", "weight", "bias")
_MOST_ROUNDED_CHUNKS = 16
_TILE = 128  # Matrix products are fastest on multiples of this.


class Options(NamedTuple):
    criterion: Criterion
    transpose_y: bool
    chunk_bytes: int
    returns_losses: bool = False  # Of the tokens that are kept, to be read and not differentiated.
    observe: Callable[[Tensor, Tensor], None] | None = None  # Sees each chunk's logits and labels.


def _pieces(count: int, most: int) -> Iterator[slice]:
    """Of about the same size, and in whole tiles if `most` is one or more."""
    unit = _TILE if most >= _TILE else 1
    pieces = -(-count // max(most // unit * unit, 1))
    size = -(-count // (unit * max(pieces, 1))) * unit
    return (slice(first, min(first + size, count)) for first in range(0, count, max(size, 1)))


class _Head:
    """x is (tokens, hidden), in the dtype of the products. Results leave out the ignored tokens."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options
    ) -> None:
        self.x, self.bias, self.labels, self.options = x.detach(), bias, labels, options
        self.given_weight = weight.detach()
        self.criterion, self.tokens = options.criterion, x.shape[0]
        given = labels.numpy() if self.tokens else np.zeros(0)
        self.kept = np.flatnonzero(given != self.criterion.ignore_index)
        self.divisor = max(len(self.kept), 1) if self.criterion.reduction == "mean" else 1
        self.width = weight.shape[0 if options.transpose_y else 1]

    @cached_property
    def weight(self) -> Tensor:
        """Cast on first use: a backward that only scales the early gradients has none."""
        return as_dtype(self.given_weight, self.x.dtype)

    def full(self, shape: list[int], value: float, dtype: paddle.dtype = paddle.float32) -> Tensor:
        return _C_ops.full(shape, value, dtype, self.x.place)

    def rows_of(self, tensor: Tensor, own: slice) -> Tensor:
        if len(self.kept) == self.tokens:
            return tensor[own]
        return paddle.gather(tensor, paddle.to_tensor(self.kept[own], place=self.x.place))

    def in_all_rows(self, kept: Tensor) -> Tensor:
        if len(self.kept) == self.tokens:
            return kept
        sources = np.full(self.tokens, len(self.kept))
        sources[self.kept] = np.arange(len(self.kept))
        padded = paddle.concat([kept, self.full([1, *kept.shape[1:]], 0, kept.dtype)])
        return paddle.gather(padded, paddle.to_tensor(sources, place=self.x.place))

    def sweep(self, wanted: Collection[str], dlosses: Tensor | None) -> dict[str, Tensor]:
        """The losses, and the wanted gradients given one of the loss, or one for each token."""
        # Every rank of a group must cut the same chunks.
        group = self.criterion.group
        width = self.criterion.vocabulary // group.nranks if group else self.width
        most = self.options.chunk_bytes // max(width * self.x.element_size(), 1)
        chunks, results = [*_pieces(len(self.kept), most)], dict[str, Tensor]()
        losses, dx = [], []
        for own in chunks:
            x, labels = self.rows_of(self.x, own), self.rows_of(self.labels, own)
            logits = paddle.matmul(x, self.weight, False, self.options.transpose_y)
            if observe := self.options.observe:
                bias = as_dtype(self.bias, x.dtype)
                observe(logits if bias is None else logits + bias, labels)
            if dlosses is None:
                losses.append(self.criterion.losses(logits, self.bias, labels)[0])
            else:
                dloss = self.rows_of(dlosses, own) if dlosses.ndim else dlosses
                losses.append(self.criterion.losses_and_gradient(logits, self.bias, labels, dloss))
            if "x" in wanted:
                dx.append(paddle.matmul(logits, self.weight, False, not self.options.transpose_y))
            if "weight" in wanted:
                self._add_dweight(results, x, logits, len(chunks))
            if "bias" in wanted:
                results["bias"] = as_dtype(logits.sum(0), paddle.float32) + results.get("bias", 0)
            del logits  # Or two chunks' would be held at once.
        if dx:
            results["x"] = paddle.concat(dx)
        return results | {"losses": paddle.concat(losses)}

    def _add_dweight(
        self, results: dict[str, Tensor], x: Tensor, dlogits: Tensor, chunks: int
    ) -> None:
        def factors(features: Tensor) -> tuple[Tensor, Tensor]:
            return (dlogits, features) if self.options.transpose_y else (features, dlogits)

        if "weight" not in results:
            if chunks <= _MOST_ROUNDED_CHUNKS and self.given_weight.dtype == x.dtype:
                results["weight"] = paddle.matmul(*factors(x), True, False)
                return
            results["weight"] = self.full(self.weight.shape, 0)
        if native("loss").try_add_product(results["weight"], *factors(x)):
            return
        # Some features at a time, as each product needs memory before it is added.
        for own in _pieces(x.shape[1], max(x.shape[0] // 8, _TILE)):
            sums = results["weight"][:, own] if self.options.transpose_y else results["weight"][own]
            native("loss").accumulate(sums, paddle.matmul(*factors(x[:, own]), True, False))

    def early_dloss(self) -> float:
        """The gradient of each token's loss that the forward assumes."""
        if self.x.dtype != paddle.float16:
            return 1 / self.divisor
        largest = max(float(self.weight.max()), -float(self.weight.min()), 1.0)
        return float(2.0 ** (10 - np.ceil(np.log2(largest)))) if np.isfinite(largest) else 1.0

    def outputs(self, losses: Tensor | None) -> Tensors:
        return [self._reduced(losses), *[losses] * self.options.returns_losses]

    def _reduced(self, losses: Tensor | None) -> Tensor:
        if self.criterion.reduction == "none":
            return self.full([self.tokens], 0) if losses is None else self.in_all_rows(losses)
        return self.full([], 0) if losses is None else losses.sum() / self.divisor


class LinearCrossEntropy(Operator):
    """Takes x, weight, bias, labels and the `Options`."""

    input_count = 4

    def forward(self, *arguments: Any) -> Tensors:
        with paddle.no_grad(), WithoutAmp():
            head = _Head(*arguments)
            return head.outputs(head.sweep((), None)["losses"] if len(head.kept) else None)

    def forward_for_backward(self, *arguments: Any) -> Forward:
        head, inputs = _Head(*arguments), dict(zip(_NAMES, arguments, strict=False))
        wanted = {name for name, t in inputs.items() if t is not None and not t.stop_gradient}
        early = _early_results(head, wanted) if len(head.kept) else {}
        outputs = head.outputs(early.pop("losses", None))
        # The first backward scales these in place and returns them, so Paddle must not save them.
        backward = partial(_backward, head.options, wanted, early)
        return Forward(outputs, arguments[:4], backward, [False, True][: len(outputs)])


def _early_results(head: _Head, wanted: set[str]) -> dict[str, Any]:
    is_uniform = head.criterion.reduction != "none" and head.x.dtype != paddle.float16
    early, dloss = wanted if is_uniform else wanted & {"x"}, head.early_dloss()
    return head.sweep(early, head.full([], dloss) if early else None) | {"dloss": dloss}


def _backward(
    options: Options, wanted: set[str], early: dict[str, Any], saved: Tensors, gradients: Tensors
) -> Tensors:
    x, weight, bias, labels = saved
    head = _Head(x, weight, bias, labels, options)
    if not len(head.kept):
        return [None] * 4
    results = early.copy() or _early_results(head, wanted)  # A retained graph works them out again.
    early.clear()
    dloss: Tensor = gradients[0]
    scale = 1 / (head.divisor * results["dloss"])
    for name in {"weight", "bias"} & results.keys():
        if not math.isclose(factor := float(dloss) * scale, 1):
            results[name].scale_(factor)
    if late := wanted - results.keys():
        results |= head.sweep(late, dloss / head.divisor)
    if "x" in wanted:
        factors = head.rows_of(dloss, slice(len(head.kept))).unsqueeze(1) if dloss.ndim else dloss
        dx = as_dtype(results["x"], paddle.float32) * (factors * scale)
        if head.criterion.group:
            paddle.distributed.all_reduce(dx, group=head.criterion.group)
        results["x"] = head.in_all_rows(as_dtype(dx, head.x.dtype))
    given: dict[str, Tensor] = dict(zip(_NAMES, saved, strict=False))
    return [
        as_dtype(results[n], given[n].dtype) if n in wanted else None for n in (*_NAMES, "labels")
    ]
