"""A whole layer of SwiGLU experts, beside the same on PyTorch's grouped GEMM.

A `bwd` row is the forward and the backward together. Routing is done beforehand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from . import shapes
from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import Call, floors, measure
from .weight_only import quantized

_SILU = 3
_LEAVES = ("x", "shares", "gate", "down")


def _by_loop(experts: Tensor, x: Tensor, shares: Tensor, gate: Any, down: Any) -> Tensor:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate, down, strict=True)):
        tokens, choices = torch.where(experts == expert)
        left, right = (x[tokens] @ first).chunk(2, -1)
        y = y.index_add(0, tokens, (silu(left) * right) @ second * shares[tokens, choices, None])
    return y


def _by_grouped_mm(
    experts: Tensor, x: Tensor, shares: Tensor, gate: Tensor, down: Tensor
) -> Tensor:
    ids, pairs = experts.flatten().sort()
    every = torch.arange(len(gate), dtype=ids.dtype, device=ids.device)
    product = partial(torch._grouped_mm, offs=torch.searchsorted(ids, every, right=True).int())
    tokens = pairs // experts.shape[1]
    left, right = product(x[tokens], gate).chunk(2, -1)
    results = product(silu(left) * right, down) * shares.flatten()[pairs, None]
    return torch.zeros_like(x).index_add(0, tokens, results)


def _held_megabytes(forward: Call) -> int:
    before = torch.cuda.memory_allocated()
    _results = forward()
    return round((torch.cuda.memory_allocated() - before) / 1e6)


class _Layer:
    def __init__(self, kernels: Kernels, shape: Sequence[int], is_skewed: bool = False) -> None:
        tokens, k, count, hidden, width = self.shape = shape
        logits = normal(tokens, count, dtype=torch.float32)
        if is_skewed:
            logits[:, 0] = torch.where(torch.arange(tokens, device=logits.device) % 2 == 0, 5, -9)
        shares, experts = logits.softmax(-1).topk(k)
        self.kernels, self.experts, self.x = kernels, experts.int(), normal(tokens, hidden)
        self.gate = normal(count, hidden, 2 * width) / hidden**0.5
        self.down = normal(count, width, hidden) / width**0.5
        self.leaves = [self.x, shares.to(self.x.dtype), self.gate, self.down]
        self.fields: dict[str, Any] = dict(zip(_LEAVES, self.leaves, strict=True))
        self.fields.update(tokens=tokens, k=k, expert_count=count, experts=self.experts)
        self.fields.update(hidden=hidden, intermediate=width, activation=_SILU)

    def forward(self, exact: Sequence[Any], **fields: Any) -> Call:
        y = poisoned_like(self.x)
        call = self.kernels.bind("moe_mlp_forward", ["y"], **self.fields | fields, y=y)
        with torch.no_grad():
            check("moe", {"y": y}, [_by_loop(self.experts, *exact)])
        return call

    def labels(self, direction: str, variant: str) -> tuple[str, str, Sequence[int], str]:
        return "moe", direction, self.shape, variant

    def peers(self, wanted: bool) -> dict[str, Callable[..., Tensor]]:
        # Its kernels are fastest if the inputs are each weight's dense axis.
        given = [*self.leaves[:2], *(w.mT.contiguous().mT for w in self.leaves[2:])]
        leaves = [tensor.detach().requires_grad_() for tensor in given]
        return {"grouped_mm": partial(_by_grouped_mm, self.experts, *leaves)} if wanted else {}


def _training_rows(layer: _Layer, with_peers: bool, variant: str) -> Iterator[Row]:
    tokens, k, count, hidden, width = layer.shape
    exact, peers, dy = in_float64(layer.leaves), layer.peers(with_peers), normal(tokens, hidden)
    rows, gated = (normal(count, tokens * k // count, size) for size in (hidden, width))

    def products() -> object:
        return rows @ layer.gate, gated @ layer.down

    inferring = {name: torch.no_grad()(peer) for name, peer in peers.items()}
    yield measure(layer.labels("fwd", variant), layer.forward(exact), products, inferring)

    sums = layer.x.new_empty(tokens * k, 2 * width)
    forward = layer.forward(exact, sums=sums)
    gradients = {f"d{name}": poisoned_like(layer.fields[name]) for name in _LEAVES}
    backward = layer.kernels.bind("moe_mlp_backward", **layer.fields, **gradients, sums=sums, dy=dy)
    check(
        "moe", gradients, torch.autograd.grad(_by_loop(layer.experts, *exact), exact, dy.double())
    )

    def both_passes(peer: Any) -> object:
        return torch.autograd.grad(peer(), peer.args[1:], dy)

    training = {name: partial(both_passes, peer) for name, peer in peers.items()}
    row = measure(
        layer.labels("bwd", variant),
        lambda: (forward(), backward()),
        lambda: [products() for _ in range(3)],
        training,
    )
    held = {name: _held_megabytes(peer) for name, peer in peers.items()}
    yield replace(row, megabytes={"ours": round((sums.nbytes + dy.nbytes) / 1e6), **held})


def _decoding_rows(layer: _Layer, with_peers: bool) -> Iterator[Row]:
    def reading(weights: Sequence[Tensor]) -> Call:
        """The floor reads half of the used weights' bytes, and writes as many."""
        share = len(layer.experts.unique()) / len(layer.gate)
        half = layer.x.new_empty(int(sum(w.nbytes for w in weights) * share) // 4)
        return floors(half, half)[0]

    exact = in_float64(layer.leaves)
    peers = {name: torch.no_grad()(peer) for name, peer in layer.peers(with_peers).items()}
    floor = reading([layer.gate, layer.down])
    yield measure(layer.labels("fwd", "bf16"), layer.forward(exact), floor, peers)

    each = {n: [quantized(layer.kernels, w, 4, 128) for w in layer.fields[n]] for n in _LEAVES[2:]}
    fields = {name: [stored for stored, _ in own] for name, own in each.items()}
    ours = layer.forward([*exact[:2], *([w for _, w in own] for own in each.values())], **fields)
    floor = reading([w[key] for own in fields.values() for w in own for key in ("codes", "scales")])
    yield measure(layer.labels("fwd", "int4"), ours, floor, {})


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    few, many = shapes.MOE_TOKENS
    for shape in shapes.MOE:
        yield from _training_rows(_Layer(kernels, (many, *shape)), with_peers, "balanced")
        yield from _training_rows(_Layer(kernels, (many, *shape), True), with_peers, "half on one")
        yield from _decoding_rows(_Layer(kernels, (few, *shape)), with_peers)
