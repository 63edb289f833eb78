"""RMSNorm and LayerNorm beside torch, torch.compile and Liger."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from . import shapes
from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import floors, measure, with_backward

EPSILON = 1e-5


def _torch_norm(x: torch.Tensor, scale: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    if bias:
        return F.layer_norm(x, scale.shape, scale, bias[0], EPSILON)
    return F.rms_norm(x, scale.shape, scale, EPSILON)


def _peers() -> dict[str, Callable[..., torch.Tensor]]:
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm

    def liger(x: torch.Tensor, scale: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
        if bias:
            return liger_layer_norm(x, scale, bias[0], EPSILON)
        return liger_rms_norm(x, scale, EPSILON, in_place=False)

    torch._dynamo.reset()  # A fresh compile for each shape gives torch.compile its best.
    torch._functorch.config.donated_buffer = False  # Its backward is run more than once.
    compiled = torch.compile(_torch_norm, dynamic=False)
    return {"torch": _torch_norm, "torch.compile": compiled, "liger": liger}


def _case(kernels: Kernels, op: str, shape: tuple[int, int], with_peers: bool) -> Iterator[Row]:
    count, width = shape
    dy, inputs = normal(*shape), {"x": normal(*shape), "scale": normal(width)}
    statistics = {"invvar": torch.empty(count, device="cuda")}
    if op == "layer_norm":
        inputs["bias"], statistics["mean"] = normal(width), torch.empty(count, device="cuda")
    common = {"rows": count, "width": width, "epsilon": EPSILON, **inputs, **statistics}
    y, gradients = poisoned_like(dy), {f"d{name}": poisoned_like(t) for name, t in inputs.items()}
    ours = (
        kernels.bind("norm_forward", **common, y=y),
        kernels.bind("norm_backward", **common, dy=dy, **gradients),
    )
    leaves = in_float64([*inputs.values()])
    exact = _torch_norm(*leaves)
    check(op, {"y": y, **gradients}, [exact, *torch.autograd.grad(exact, leaves, dy.double())])

    functions = _peers() if with_peers else {}
    peers = {name: with_backward(f, [*inputs.values()], dy) for name, f in functions.items()}
    for index, direction in enumerate(("fwd", "bwd")):
        yield measure(
            (op, direction, shape, "rows"),
            ours[index],
            floors(inputs["x"], dy)[index],
            {name: calls[index] for name, calls in peers.items()},
        )


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for op in ("rms_norm", "layer_norm"):
        for shape in shapes.NORM:
            yield from _case(kernels, op, shape, with_peers)
