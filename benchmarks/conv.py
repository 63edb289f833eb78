"""The causal convolution, with bias and SiLU, beside causal-conv1d."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from . import shapes
from .checks import check, in_float64, in_layout, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import floors, measure, with_backward

OP = "causal_conv1d"


def _reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    taps = (padded[..., k : k + x.shape[2]] * weight[:, k, None] for k in range(weight.shape[1]))
    return F.silu(sum(taps, bias[:, None]))


def case(
    kernels: Kernels,
    shape: tuple[int, ...],
    layout: str,
    with_peers: bool,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[Row]:
    random = partial(normal, dtype=dtype)
    x, dout = in_layout(random(*shape), layout), in_layout(random(*shape), layout)
    inputs = {"x": x, "weight": random(shape[1], shapes.CONV_WIDTH), "bias": random(shape[1])}
    sizes = dict(zip(("batch", "channels", "length"), shape, strict=True))
    common = {**sizes, "width": shapes.CONV_WIDTH, "silu": 1, **inputs}
    out, gradients = poisoned_like(x), {f"d{name}": poisoned_like(t) for name, t in inputs.items()}
    ours = (
        kernels.bind("conv_forward", ["out"], **common, out=out),
        kernels.bind("conv_backward", ["dx"], **common, dout=dout, **gradients),
    )
    leaves = in_float64([*inputs.values()])
    exact = _reference(*leaves)
    check(
        OP, {"out": out, **gradients}, [exact, *torch.autograd.grad(exact, leaves, dout.double())]
    )

    peer = None
    if with_peers:
        from causal_conv1d.causal_conv1d_interface import causal_conv1d_fn

        peer = with_backward(partial(causal_conv1d_fn, activation="silu"), [*inputs.values()], dout)
    for index, direction in enumerate(("fwd", "bwd")):
        peers = {"causal-conv1d": peer[index]} if peer else {}
        yield measure(
            (OP, direction, shape, layout), ours[index], floors(x, dout)[index], peers, dtype
        )


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.CONV:
        for layout in shapes.LAYOUTS:
            yield from case(kernels, shape, layout, with_peers)
