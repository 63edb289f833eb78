"""RMSNorm and LayerNorm beside torch, torch.compile and Liger."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from . import shapes
from .entry_points import Kernels
from .norm_problem import EPSILON, Problem, Variant
from .report import Row
from .timing import measure, with_backward

VARIANTS = {
    "residual": Variant(residual=torch.bfloat16),
    "residual in fp32": Variant(residual=torch.float32),
    "gate before": Variant(gate="before"),
    "gate after": Variant(gate="after"),
    "8 groups": Variant(groups=8),
    "gate before, 8 groups": Variant(gate="before", groups=8),
    "weight offset": Variant(weight_offset=1),
    "no weight": Variant(weight=False),
    "no bias": Variant(bias=False),
    "32 heads of a QKV": Variant(groups=32, heads=True),
}
_WIDEST_FOR_LIGER = 65536


def _torch_norm(x: torch.Tensor, scale: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    if bias:
        return F.layer_norm(x, scale.shape, scale, bias[0], EPSILON)
    return F.rms_norm(x, scale.shape, scale, EPSILON)


def peers(width: int) -> dict[str, Callable[..., torch.Tensor]]:
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm

    def liger(x: torch.Tensor, scale: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        if bias:
            return liger_layer_norm(x, scale, bias[0], EPSILON)
        return liger_rms_norm(x, scale, EPSILON, in_place=False)

    torch._dynamo.reset()  # A fresh compile for each shape gives torch.compile its best.
    torch._functorch.config.donated_buffer = False  # Its backward is run more than once.
    compiled = torch.compile(_torch_norm, dynamic=False)
    from_torch = {"torch": _torch_norm, "torch.compile": compiled}
    return from_torch | ({"liger": liger} if width <= _WIDEST_FOR_LIGER else {})


def peer_inputs(problem: Problem) -> list[torch.Tensor]:
    return [tensor.squeeze(-2) for tensor in problem.inputs.values()]


def op_name(variant: Variant) -> str:
    return "layer_norm" if variant.centered else "rms_norm"


def case(
    kernels: Kernels,
    shape: tuple[int, int],
    variant: Variant,
    with_peers: bool,
    label: str = "rows",
) -> Iterator[Row]:
    problem = Problem(shape, variant)
    ours, floors = problem.ours(kernels), problem.floors()
    functions, dy = peers(shape[1]) if with_peers else {}, problem.cotangents["dy"].squeeze(1)
    others = {name: with_backward(f, peer_inputs(problem), dy) for name, f in functions.items()}
    for index, direction in enumerate(("fwd", "bwd")):
        yield measure(
            (op_name(variant), direction, shape, label),
            ours[index],
            floors[index],
            {name: calls[index] for name, calls in others.items()},
            variant.dtype,
        )


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for centered in (False, True):
        for shape in shapes.NORM:
            yield from case(kernels, shape, Variant(centered), with_peers)


def variant_rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    """Beside their floors alone: no peer has them all."""
    torch.manual_seed(0)
    for centered in (False, True):
        for label, variant in VARIANTS.items():
            if centered or variant.bias:
                changed = replace(variant, centered=centered)
                yield from case(kernels, shapes.NORM_VARIANTS, changed, False, label)
