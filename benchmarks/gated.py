"""SwiGLU in both forms, and cross-entropy from logits, beside their memory floors."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import cross_entropy, silu

from . import shapes
from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import floors, measure

_CHECKED_ROWS = 256  # At each end; all would not fit in float64.


def _swiglu(kernels: Kernels, shape: Sequence[int], form: str) -> Iterator[Row]:
    both, dy = normal(1, 1, shape[0], 2 * shape[1]), normal(1, 1, *shape)
    parts = [*both.chunk(2, 3), *poisoned_like(both).chunk(2, 3)]
    gate, up, dgate, dup = parts if form == "halves" else [part.contiguous() for part in parts]
    y, common = poisoned_like(dy), {"shape": (1, 1, *shape), "gate": gate, "up": up}
    forward = kernels.bind("gated_forward", ["y"], **common, y=y)
    backward = kernels.bind("gated_backward", **common, dy=dy, dgate=dgate, dup=dup)
    leaves = in_float64([gate, up])
    exact = silu(leaves[0]) * leaves[1]
    gradients = torch.autograd.grad(exact, leaves, dy.double())
    check("swiglu", {"y": y, "dgate": dgate, "dup": dup}, [exact, *gradients])
    # Forward, two reads and a write; backward, three reads and two writes.
    _, add = floors(dy, y)
    scale, _ = floors(torch.empty_like(dy), y)
    yield measure(("swiglu", "fwd", shape, form), forward, add, {})
    yield measure(("swiglu", "bwd", shape, form), backward, lambda: (add(), scale()), {})


def _cross_entropy(kernels: Kernels, shape: Sequence[int]) -> Iterator[Row]:
    tokens, width = shape
    logits, labels = normal(1, *shape), torch.randint(width, (1, tokens), device="cuda")
    lse, losses, dlosses = (torch.randn(1, tokens, device="cuda") for _ in range(3))
    dlogits = poisoned_like(logits)
    common = {"batch": 1, "tokens": tokens, "width": width, "ignore_index": -100}
    given = {"logits": logits, "labels": labels, "lse": lse}
    forward = kernels.bind("cross_entropy_forward", **common, **given, losses=losses)
    backward = kernels.bind(
        "cross_entropy_backward", **common, **given, dlosses=dlosses, dlogits=dlogits
    )
    for own in (slice(_CHECKED_ROWS), slice(-_CHECKED_ROWS, None)):
        leaves = in_float64([logits[0, own]])
        exact = cross_entropy(leaves[0], labels[0, own], reduction="none")
        gradient = torch.autograd.grad(exact, leaves, dlosses[0, own].double())
        check(
            "cross_entropy",
            {"losses": losses[0, own], "dlogits": dlogits[0, own]},
            [exact, *gradient],
        )
    # The forward only reads, so its floor reads and writes half as many bytes.
    half = logits[0, : tokens // 2]
    yield measure(("cross_entropy", "fwd", shape, ""), forward, floors(half, half)[0], {})
    yield measure(("cross_entropy", "bwd", shape, ""), backward, floors(logits, logits)[0], {})


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    for shape in shapes.GATED:
        for form in ("pair", "halves"):
            yield from _swiglu(kernels, shape, form)
    yield from _cross_entropy(kernels, shapes.CROSS_ENTROPY)
