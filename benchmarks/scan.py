"""The selective scan beside mamba-ssm, which is channel-first whichever layout we are given."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from . import shapes
from .checks import check, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .scan_problem import Problem, Run, Variant
from .timing import measure

_VARIANT_SHAPE = (8, 1536, 2048)
_VARIANTS = {
    "plain": Variant(),
    "fp16": Variant(dtype=torch.float16),
    "fp32": Variant(dtype=torch.float32),
    "8 states": Variant(states=8),
    "64 states": Variant(states=64),
    "128 states": Variant(states=128),
    "4 groups": Variant(groups=4),
    "no z": Variant(gated=False),
}
_LENGTHS = (16384, 163840)
_UPDATE_SHAPE = (256, 5120, 16)


def _timed(op: str, problem: Problem, layout: str, ours: Run, peer: Run | None) -> Iterator[Row]:
    peers, dtype = {"mamba-ssm": peer} if peer else {}, problem.variant.dtype
    forwards = {name: run.forward for name, run in peers.items()}
    backwards = {name: run.backward for name, run in peers.items()}
    yield measure((op, "fwd", problem.shape, layout), ours.forward, None, forwards, dtype)
    yield measure((op, "bwd", problem.shape, layout), ours.backward, None, backwards, dtype)


def case(
    kernels: Kernels, op: str, problem: Problem, with_peers: bool, layouts: Sequence[str]
) -> Iterator[Row]:
    exact, peer = problem.exact(), problem.mamba_ssm() if with_peers else None
    for layout in layouts:
        ours = problem.ours(kernels, layout)
        check(op, ours.results, exact)
        yield from _timed(op, problem, layout, ours, peer)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for shape in shapes.SCAN:
        problem = Problem(shape, Variant())
        yield from case(kernels, "selective_scan", problem, with_peers, shapes.LAYOUTS)


def variant_rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    layout = shapes.LAYOUTS[0]
    for name, variant in _VARIANTS.items():
        yield from case(kernels, name, Problem(_VARIANT_SHAPE, variant), with_peers, [layout])
    for length in _LENGTHS:
        problem = Problem((1, _VARIANT_SHAPE[1], length), Variant())
        yield from case(kernels, "long", problem, with_peers, [layout])

    problem = Problem(_VARIANT_SHAPE, Variant())
    starts = torch.rand(_VARIANT_SHAPE[::2], device="cuda") < 1 / 200
    for name, option in {"seq_idx": starts.cumsum(1).int(), "reverse": True}.items():
        ours = problem.ours(kernels, layout, **{name: option})
        check(name, ours.results, problem.exact(**{name: option}))
        yield from _timed(name, problem, layout, ours, None)

    for name, dtype in {"update, fp32": torch.float32, "update, bf16": torch.bfloat16}.items():
        yield _update_row(kernels, name, dtype)


def _update_row(kernels: Kernels, op: str, state_dtype: torch.dtype) -> Row:
    batch, channels, states = _UPDATE_SHAPE
    state = normal(batch, 1, channels, states, dtype=state_dtype)
    inputs = {name: normal(batch, 1, channels) for name in ("x", "dt", "z")}
    inputs |= {name: normal(batch, 1, states) for name in ("B", "C")}
    inputs |= {name: normal(1, channels, dtype=torch.float32) for name in ("D", "dt_bias")}
    inputs["A"] = -normal(1, channels, states, dtype=torch.float32).exp()
    x, dt, z, B, C, D, bias, A = (tensor.double() for tensor in inputs.values())
    step = F.softplus(dt + bias)[..., None]
    h = torch.exp(step * A) * state.double() + step * x[..., None] * B[:, None]
    y = ((h * C[:, None]).sum(3) + D * x) * F.silu(z)

    out = poisoned_like(inputs["x"])
    sizes = {"batch": batch, "slots": batch, "heads": 1, "channels": channels, "states": states}
    ours = kernels.bind(
        "scan_update", **sizes, groups=1, dt_softplus=1, state=state, out=out, **inputs
    )
    check(op, {"out": out, "state": state}, [y, h])
    # The state is read and written; x, dt and z are read and out is written.
    same_bytes = normal((state.nbytes + 2 * out.nbytes) // 2)
    return measure((op, "fwd", _UPDATE_SHAPE, "rows"), ours, lambda: same_bytes * 2, {})
