"""The scaled softmax, unmasked, under each kind of mask and causal, beside torch.compile."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from . import shapes
from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import Call, floors, measure, with_backward

MASKS = ("none", "bool", "additive", "causal")
_SCALE = 0.5


def _reference(x: torch.Tensor, mask: torch.Tensor | None, causal: bool) -> torch.Tensor:
    scores = x.to(torch.promote_types(x.dtype, torch.float32)) * _SCALE
    if causal:
        queries, keys = (torch.arange(-size, 0, device="cuda") for size in x.shape[-2:])
        mask = queries[:, None] < keys
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask, -torch.inf)
    return scores.softmax(-1).to(x.dtype)


class Problem:
    def __init__(
        self, shape: Sequence[int], kind: str, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        """The masks are as GPT-NeoX passes them: one for each batch row, shared by its heads."""
        self.x, self.dy = (torch.randn(shape, dtype=dtype, device="cuda") for _ in range(2))
        self.causal, self.mask = kind == "causal", None
        if kind in ("bool", "additive"):
            terms = normal(shape[0], 1, *shape[2:], dtype=dtype)
            self.mask = terms > 1 if kind == "bool" else terms

    def ours(self, kernels: Kernels) -> tuple[Call, Call]:
        y, dx = poisoned_like(self.x), poisoned_like(self.x)
        sizes = dict(zip(("batch", "heads", "queries", "keys"), y.shape, strict=True))
        common = {**sizes, "causal": self.causal, "scale": _SCALE, "y": y}
        calls = (
            kernels.bind("softmax_forward", ["y"], **common, x=self.x, mask=self.mask),
            kernels.bind("softmax_backward", ["dx"], **common, dy=self.dy, dx=dx),
        )
        for row in range(len(y)):  # All at once would not fit in float64.
            leaves = in_float64([self.x[row]])
            exact = _reference(
                leaves[0], None if self.mask is None else self.mask[row], self.causal
            )
            gradient = torch.autograd.grad(exact, leaves, self.dy[row].double())
            check("softmax", {"y": y[row], "dx": dx[row]}, [exact, *gradient])
        return calls

    def compiled(self) -> tuple[Call, Call]:
        torch.compiler.reset()
        function = torch.compile(_reference, dynamic=False)
        return with_backward(
            partial(function, mask=self.mask, causal=self.causal), [self.x], self.dy
        )


def case(kernels: Kernels, shape: Sequence[int], kind: str, with_peers: bool) -> Iterator[Row]:
    problem = Problem(shape, kind)
    ours, peer = problem.ours(kernels), problem.compiled() if with_peers else None
    for index, direction in enumerate(("fwd", "bwd")):
        peers = {"torch.compile": peer[index]} if peer else {}
        floor = floors(problem.x, problem.dy)[index]
        yield measure(("softmax", direction, shape, kind), ours[index], floor, peers)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.SOFTMAX:
        for kind in MASKS:
            yield from case(kernels, shape, kind, with_peers)
