"""Mamba-2's scan with D, a bias and softplus, beside mamba-ssm's."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from . import shapes
from .checks import check, in_float64, normal, poisoned_like, relative_error
from .entry_points import Kernels
from .report import Row
from .timing import floors, measure, with_backward

_SIZES = ("batch", "length", "heads", "head_size", "groups", "states")
_REFERENCE_STEPS = 128
_PEER_STEPS = 256


def _reference(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor
) -> Tensor:
    deltas = torch.nn.functional.softplus(dt + dt_bias)
    B, C = (t.repeat_interleave(len(A) // t.shape[2], 2) for t in (B, C))
    state, ys = x.new_zeros(len(x), *x.shape[2:], B.shape[3]), []
    runs = (t.split(_REFERENCE_STEPS, 1) for t in (x * deltas[..., None], deltas * A, B, C))
    for inputs, exponents, into, out_of in zip(*runs, strict=True):
        so_far = exponents.cumsum(1).mT
        decays = (so_far[..., None] - so_far[..., None, :]).tril().exp().tril()
        weights = torch.einsum("bthn,bshn->bhts", out_of, into) * decays
        carried = torch.einsum("bht,bthn,bhpn->bthp", so_far.exp(), out_of, state)
        ys.append(carried + torch.einsum("bhts,bshp->bthp", weights, inputs))
        added = torch.einsum("bhs,bshp,bshn->bhpn", decays[:, :, -1], inputs, into)
        state = state * so_far[..., -1, None, None].exp() + added
    return torch.cat(ys, 1) + D[:, None] * x


def _mamba_ssm(*inputs: Tensor) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    *given, D, bias = inputs
    return mamba_chunk_scan_combined(*given, _PEER_STEPS, D=D, dt_bias=bias, dt_softplus=True)


def _rows(kernels: Kernels, shape: Sequence[int], with_peers: bool) -> Iterator[Row]:
    batch, length, heads, _, groups, states = shape
    x, dy = normal(*shape[:4]), normal(*shape[:4])
    B, C = (normal(batch, length, groups, states) for _ in range(2))
    D, bias = (normal(heads, dtype=torch.float32) for _ in range(2))
    A = -torch.rand_like(D)
    inputs = {"x": x, "dt": normal(*shape[:3]), "A": A, "B": B, "C": C, "D": D, "dt_bias": bias}
    fields: dict[str, Any] = dict(zip(_SIZES, shape, strict=True), softplus=True, **inputs)
    y, gradients = poisoned_like(x), {f"d{n}": poisoned_like(t) for n, t in inputs.items()}
    forward = kernels.bind("ssd_forward", ["y"], **fields, y=y)
    backward = kernels.bind("ssd_backward", **fields, **gradients, dy=dy)

    leaves = in_float64([*inputs.values()])
    exact = _reference(*leaves)
    # The fp32 gradients are sums of products of bf16, and are held to its bound.
    results = {name: result.to(x.dtype) for name, result in {"y": y, **gradients}.items()}
    expected = [exact, *torch.autograd.grad(exact, leaves, dy.double())]
    check("ssd", results, expected)

    peers = {"mamba-ssm": with_backward(_mamba_ssm, [*inputs.values()], dy)} if with_peers else {}
    for their_forward, their_backward in peers.values():
        theirs: Any = [their_forward(), *cast(Sequence[Tensor], their_backward())]
        compared = zip(results, [y, *gradients.values()], theirs, expected, strict=True)
        ratios = (
            f"{n} {relative_error(a, e) / relative_error(b, e):.2f}" for n, a, b, e in compared
        )
        print("  error against float64 over mamba-ssm's:", ", ".join(ratios))
    for index, (direction, ours) in enumerate({"fwd": forward, "bwd": backward}.items()):
        others = {name: calls[index] for name, calls in peers.items()}
        yield measure(("ssd", direction, shape, ""), ours, floors(x, dy)[index], others)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.SSD:
        yield from _rows(kernels, shape, with_peers)
