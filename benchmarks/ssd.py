"""Mamba-2's scan with D, a bias and softplus, beside mamba-ssm's."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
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
_DRAWS = 12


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


class _Draw:
    """Random inputs, with our results for them and the exact ones."""

    def __init__(self, kernels: Kernels, shape: Sequence[int]) -> None:
        batch, length, heads, _, groups, states = shape
        x, self.dy = normal(*shape[:4]), normal(*shape[:4])
        B, C = (normal(batch, length, groups, states) for _ in range(2))
        D, bias = (normal(heads, dtype=torch.float32) for _ in range(2))
        A = -torch.rand_like(D)
        inputs = {"x": x, "dt": normal(*shape[:3]), "A": A, "B": B, "C": C, "D": D, "dt_bias": bias}
        fields: dict[str, Any] = dict(zip(_SIZES, shape, strict=True), softplus=True, **inputs)
        y, gradients = poisoned_like(x), {f"d{n}": poisoned_like(t) for n, t in inputs.items()}
        self.forward = kernels.bind("ssd_forward", ["y"], **fields, y=y)
        self.backward = kernels.bind("ssd_backward", **fields, **gradients, dy=self.dy)
        self.inputs, self.results = [*inputs.values()], {"y": y, **gradients}

        leaves = in_float64(self.inputs)
        exact = _reference(*leaves)
        self.expected = [exact.detach(), *torch.autograd.grad(exact, leaves, self.dy.double())]

    def error_ratios(self) -> dict[str, float]:
        forward, backward = with_backward(_mamba_ssm, self.inputs, self.dy)
        theirs: Any = [cast(Tensor, forward()).detach(), *cast(Sequence[Tensor], backward())]
        compared = zip(self.results.items(), theirs, self.expected, strict=True)
        return {n: relative_error(a, e) / relative_error(b, e) for (n, a), b, e in compared}


def _print_errors(kernels: Kernels, shape: Sequence[int]) -> None:
    """The few heads that decay slowest make most of A's gradient, so one draw says little."""
    draws = [_Draw(kernels, shape).error_ratios() for _ in range(_DRAWS)]
    print(f"  {shape}: error against float64 over mamba-ssm's; mean and range of {_DRAWS} draws")
    for name in draws[0]:
        ratios = [draw[name] for draw in draws]
        print(f"    {name} {geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def _rows(kernels: Kernels, shape: Sequence[int], with_peers: bool) -> Iterator[Row]:
    draw = _Draw(kernels, shape)
    # The fp32 gradients are sums of products of bf16, and are held to its bound.
    check("ssd", {name: t.bfloat16() for name, t in draw.results.items()}, draw.expected)
    peers = {"mamba-ssm": with_backward(_mamba_ssm, draw.inputs, draw.dy)} if with_peers else {}
    for index, (direction, ours) in enumerate({"fwd": draw.forward, "bwd": draw.backward}.items()):
        others = {name: calls[index] for name, calls in peers.items()}
        floor = floors(draw.inputs[0], draw.dy)[index]
        yield measure(("ssd", direction, shape, ""), ours, floor, others)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.SSD:
        yield from _rows(kernels, shape, with_peers)
    for shape in shapes.SSD if with_peers else ():
        _print_errors(kernels, shape)
