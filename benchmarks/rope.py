"""The rotary embedding beside torch.compile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from . import shapes
from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import Call, floors, measure, with_backward


@dataclass(frozen=True)
class Variant:
    cached: bool = True
    interleaved: bool = False
    rotated_share: float = 1
    like_llama: bool = False  # Batch first, position ids, and a quarter of the heads as keys.


VARIANTS = {
    "angles": Variant(cached=False),
    "cached": Variant(),
    "interleaved": Variant(interleaved=True),
    "partial": Variant(rotated_share=0.25),
    "q and k": Variant(like_llama=True),
}


class Problem:
    def __init__(self, shape: Sequence[int], variant: Variant) -> None:
        length, batch, _, features = shape
        self.variant, self.rotary = variant, int(features * variant.rotated_share)
        self.t, self.dy = normal(*shape), normal(*shape)
        self.ids = None
        if variant.like_llama:
            self.t, self.dy = (
                t.transpose(0, 1).contiguous().transpose(0, 1) for t in (self.t, self.dy)
            )
            self.ids = torch.arange(length, device="cuda").repeat(batch, 1).T
        rates = 10000 ** -torch.arange(0, 1, 2 / self.rotary, device="cuda")
        rates = rates.repeat_interleave(2) if variant.interleaved else rates.repeat(2)
        angles = torch.arange(length, device="cuda")[:, None] * rates
        self.tables = (
            {"cos": angles.cos(), "sin": angles.sin()} if variant.cached else {"angles": angles}
        )

    def reference(self, t: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(t.dtype, torch.float32)
        tables = [table.to(wide) for table in self.tables.values()]
        tables = [(x[:, None] if self.ids is None else x[self.ids])[:, :, None] for x in tables]
        cos, sin = tables if self.variant.cached else (tables[0].cos(), tables[0].sin())
        turned, rest = t[..., : self.rotary].to(wide), t[..., self.rotary :]
        if self.variant.interleaved:
            quarter_turn = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
        else:
            earlier, later = turned.chunk(2, -1)
            quarter_turn = torch.cat([-later, earlier], -1)
        y = (turned * cos + quarter_turn * sin).to(t.dtype)
        return torch.cat([y, rest], -1) if rest.shape[-1] else y

    def _bind(self, kernels: Kernels, t: torch.Tensor, y: torch.Tensor, transposed: bool) -> Call:
        length, batch, heads, features = t.shape
        keys = heads // 4 if self.variant.like_llama else 0
        fields = {"length": length, "batch": batch, "features": features, "rotary": self.rotary}
        fields |= {"interleaved": self.variant.interleaved, "positions": length, **self.tables}
        fields |= {"heads": heads - keys, "t": t, "y": y, "position_ids": self.ids}
        if keys:
            fields |= {"other_heads": keys, "other_t": t[:, :, -keys:], "other_y": y[:, :, -keys:]}
        return kernels.bind("rope", [] if keys else ["y"], **fields, transposed=transposed)

    def ours(self, kernels: Kernels) -> tuple[Call, Call]:
        y, dt = poisoned_like(self.t), poisoned_like(self.t)
        calls = self._bind(kernels, self.t, y, False), self._bind(kernels, self.dy, dt, True)
        leaves = in_float64([self.t])
        exact = self.reference(*leaves)
        check(
            "rope",
            {"y": y, "dt": dt},
            [exact, *torch.autograd.grad(exact, leaves, self.dy.double())],
        )
        return calls

    def compiled(self) -> tuple[Call, Call]:
        torch.compiler.reset()
        return with_backward(torch.compile(self.reference, dynamic=False), [self.t], self.dy)


def case(kernels: Kernels, shape: Sequence[int], name: str, with_peers: bool) -> Iterator[Row]:
    problem = Problem(shape, VARIANTS[name])
    ours, peer = problem.ours(kernels), problem.compiled() if with_peers else None
    floor, _ = floors(problem.t, problem.dy)  # The backward too reads one tensor and writes one.
    for index, direction in enumerate(("fwd", "bwd")):
        peers = {"torch.compile": peer[index]} if peer else {}
        yield measure(("rope", direction, shape, name), ours[index], floor, peers)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.ROPE:
        for name in VARIANTS:
            yield from case(kernels, shape, name, with_peers)
