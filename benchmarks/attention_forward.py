"""The attention forward against FlashAttention-2, cuDNN and FlexAttention, through PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from . import shapes
from .attention import compiled_flex, document_ends
from .attention_problem import sdpa
from .checks import check, normal, poisoned_like, relative_error
from .entry_points import Kernels
from .report import Row
from .timing import Call, measure


class Forward:
    """One attention forward: its inputs, its float64 answer, and our kernel."""

    def __init__(
        self, shape: Sequence[int], causal: bool, ends: torch.Tensor | None = None
    ) -> None:
        """`shape` is (batch, queries, keys, heads, key heads, size). `ends` divides documents."""
        batch, queries, keys, heads, key_heads, size = self.shape = shape
        self.causal = causal
        self.q = normal(batch, queries, heads, size)
        self.k, self.v = (normal(batch, keys, key_heads, size) for _ in range(2))
        self.exact = torch.empty_like(self.q, dtype=torch.float64)
        query, key = (
            torch.arange(queries, device="cuda")[:, None],
            torch.arange(keys, device="cuda"),
        )
        for row, head in product(range(batch), range(heads)):
            k, v = (t[row, :, head * key_heads // heads].double() for t in (self.k, self.v))
            scores = self.q[row, :, head].double() * size**-0.5 @ k.T
            if causal:
                scores.masked_fill_(query < key, -torch.inf)
            if ends is not None:
                scores.masked_fill_(query >= ends[row], -torch.inf)
            self.exact[row, :, head] = scores.softmax(1) @ v

    def ours(self, kernels: Kernels, **options: Any) -> tuple[Call, torch.Tensor]:
        names = ("batch", "queries", "keys", "heads", "key_heads", "head_size")
        fields: dict[str, Any] = dict(zip(names, self.shape, strict=True))
        tensors = {"q": self.q, "k": self.k, "v": self.v, "out": poisoned_like(self.q)}
        out = tensors["out"]
        if "query_starts" in options:
            tensors = {name: tensor.flatten(0, 1)[None] for name, tensor in tensors.items()}
            fields.update(batch=1, queries=tensors["q"].shape[1], keys=tensors["k"].shape[1])
        fields["lse"] = torch.empty(
            [fields[n] for n in ("batch", "heads", "queries")], device="cuda"
        )
        call = kernels.bind("attention_forward", causal=self.causal, **fields, **tensors, **options)
        check("attention", {"out": out}, [self.exact])
        return call, out

    def heads_first(self) -> list[torch.Tensor]:
        return [tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v)]


def _row(kernels: Kernels, problem: Forward, peers: Sequence[str], **options: Any) -> Row:
    ours, out = problem.ours(kernels, **options)
    calls = {name: partial(sdpa, name, problem.causal, *problem.heads_first()) for name in peers}
    if "fa2" in calls:
        theirs = calls["fa2"]().transpose(1, 2)
        ratio = relative_error(out, problem.exact) / relative_error(theirs, problem.exact)
        print(f"  error against float64: {ratio:.3f}x fa2's")
        if not ratio <= 1.5:
            raise SystemExit("error: attention's error is over 1.5 times fa2's")
    label = "causal" if problem.causal else "full"
    return measure(("attention", "fwd", problem.shape, label), ours, None, calls)


def rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    for shape, causal in shapes.ATTENTION_FORWARD:
        yield _row(kernels, Forward(shape, causal), ("fa2", "cudnn") if peers else ())


def mma_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    for shape, causal in shapes.ATTENTION_FORWARD:
        yield _row(kernels, Forward(shape, causal), ("fa2",) if peers else (), as_sm=80)


def decode_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    for shape in shapes.ATTENTION_DECODE:
        yield _row(kernels, Forward(shape, False), ("fa2", "cudnn") if peers else ())


def packed_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    for batch, length, heads, size in shapes.PACKED_ATTENTION:
        ends = document_ends(batch, length)
        problem = Forward((batch, length, length, heads, heads, size), True, ends)
        others = {"flex": partial(compiled_flex(ends), *problem.heads_first())} if peers else {}
        in_tokens = ends + length * torch.arange(batch, device="cuda")[:, None]
        starts = torch.nn.functional.pad(in_tokens.unique(), (1, 0))
        forms: dict[str, dict[str, Any]] = {
            "flashmask": {"row_bounds": ends[:, None, :, None], "bound_heads": 1, "bound_count": 1},
            "varlen": {"query_starts": starts, "key_starts": starts, "sequences": len(starts) - 1},
        }
        for label, options in forms.items():
            ours, _ = problem.ours(kernels, **options)
            yield measure(("attention", "fwd", problem.shape, label), ours, None, others)
