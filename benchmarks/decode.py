"""The kernels of one decoding step, on a few rows, where latency is all that counts."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from . import conv, norm, shapes
from .checks import check, normal, poisoned_like
from .entry_points import Kernels
from .norm_problem import Problem, Variant
from .report import Row
from .timing import Call, measure


def _norm(kernels: Kernels, shape: tuple[int, int], variant: Variant, with_peers: bool) -> Row:
    problem = Problem(shape, variant)
    ours, _ = problem.ours(kernels)
    functions = norm.peers(shape[1]) if with_peers else {}
    peers = {name: partial(f, *norm.peer_inputs(problem)) for name, f in functions.items()}
    return measure((norm.op_name(variant), "fwd", shape, "rows"), ours, None, peers)


def _conv(kernels: Kernels, shape: tuple[int, int], with_peers: bool) -> Row:
    (batch, channels), width = shape, shapes.CONV_WIDTH
    x, state = normal(*shape), normal(*shape, width)
    weight, bias, out = normal(channels, width), normal(channels), poisoned_like(x)
    window = torch.cat([state[..., 1:], x[..., None]], -1).double()
    sizes = {"batch": batch, "slots": batch, "channels": channels, "length": 1, "width": width}
    ours = kernels.bind(
        "conv_update",
        **sizes,
        state_length=width,
        silu=1,
        x=x,
        state=state,
        weight=weight,
        bias=bias,
        out=out,
    )
    exact = F.silu((window * weight).sum(-1) + bias)
    check(conv.OP, {"out": out, "state": state}, [exact, window])
    peers: dict[str, Call] = {}
    if with_peers:
        from causal_conv1d.causal_conv1d_interface import causal_conv1d_update

        peers["causal-conv1d"] = partial(causal_conv1d_update, x, state, weight, bias, "silu")
    return measure(("causal_conv1d_update", "fwd", shape, "rows"), ours, None, peers)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for centered in (False, True):
        for shape in shapes.DECODE:
            yield _norm(kernels, shape, Variant(centered), with_peers)
    for shape in shapes.DECODE:
        yield _conv(kernels, shape, with_peers)
