"""One norm with random inputs: our kernels, checked against float64, and their floor."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .checks import check, in_float64, normal, poisoned_like
from .entry_points import Kernels
from .timing import Call, floors

EPSILON = 1e-5


@dataclass(frozen=True)
class Variant:
    centered: bool = False
    dtype: torch.dtype = torch.bfloat16
    residual: torch.dtype | None = None  # The dtype of the residual and of the sum.
    gate: str | None = None  # "before" or "after" the norm.
    groups: int = 1  # Each row is this many lines...
    heads: bool = False  # ...that share one weight, and are a third of a wider row.
    weight: bool = True
    bias: bool = True  # Only if centered.
    weight_offset: float = 0


class Problem:
    def __init__(self, shape: tuple[int, int], variant: Variant) -> None:
        self.variant, (self.rows, width) = variant, shape
        lines, dtype = (self.rows, variant.groups, width // variant.groups), variant.dtype
        weights = lines[2:] if variant.heads else lines[1:]
        self.inputs = {"x": normal(*lines, dtype=dtype)}
        self.cotangents = {"dy": normal(*lines, dtype=dtype)}
        if variant.heads:
            self.inputs["x"] = self.inputs["x"].repeat(1, 3, 1)[:, : variant.groups]
        if variant.weight:
            self.inputs["scale"] = normal(*weights, dtype=dtype)
        if variant.centered and variant.bias:
            self.inputs["bias"] = normal(*weights, dtype=dtype)
        if variant.gate:
            self.inputs["gate"] = normal(*lines, dtype=dtype)
        if variant.residual:
            self.inputs["residual"] = normal(*lines, dtype=variant.residual)
            self.cotangents["dsum"] = normal(*lines, dtype=variant.residual)
        self.outputs = {name[1:]: poisoned_like(t) for name, t in self.cotangents.items()}
        self.gradients = {f"d{name}": poisoned_like(t) for name, t in self.inputs.items()}

    def ours(self, kernels: Kernels) -> tuple[Call, Call]:
        variant = self.variant
        tensors = self.inputs | self.outputs | self.cotangents | self.gradients
        # The kernels take the group as the last axis.
        tensors = {name: t.mT if t.ndim > 1 else t for name, t in tensors.items()}
        names = ["invvar", "mean"][: 1 + variant.centered]
        common = {
            **{name: torch.empty(self.rows, variant.groups, device="cuda") for name in names},
            **{name: tensors.get(name) for name in ("scale", "bias", "gate")},
            "rows": self.rows,
            "width": tensors["x"].shape[1],
            "groups": variant.groups,
            "weights_per_group": not variant.heads,
            "epsilon": EPSILON,
            "scale_offset": variant.weight_offset,
            "gate_before_norm": variant.gate == "before",
        }
        forward = {name: tensors.get(name) for name in ("x", "residual", "y", "sum")}
        backward = {name: tensors[name] for name in self.cotangents | self.gradients}
        calls = (
            kernels.bind("norm_forward", ["y"], **common, **forward),
            kernels.bind(
                "norm_backward", ["dx"], **common, **backward, x=tensors.get("sum", tensors["x"])
            ),
        )
        check("norm", self.outputs | self.gradients, self._exact())
        return calls

    def floors(self) -> tuple[Call, Call]:
        """Elementwise kernels over as many bytes as the matrices of each pass hold."""

        if not (self.variant.residual or self.variant.gate or self.variant.heads):
            return floors(self.inputs["x"], self.cotangents["dy"])

        def holding(tensors: dict[str, torch.Tensor], shares: int) -> list[torch.Tensor]:
            size = sum(t.nbytes for t in tensors.values() if t.ndim == 3) // shares
            count = size // self.variant.dtype.itemsize
            return [normal(count, dtype=self.variant.dtype) for _ in range(2)]

        saved = {"x": self.outputs.get("sum", self.inputs["x"])}
        saved |= {"gate": self.inputs["gate"]} if self.variant.gate else {}
        return (
            floors(*holding(self.inputs | self.outputs, 2))[0],
            floors(*holding(saved | self.cotangents | self.gradients, 3))[1],
        )

    def _exact(self) -> list[torch.Tensor]:
        variant = self.variant
        leaves = dict(zip(self.inputs, in_float64([*self.inputs.values()]), strict=True))
        total = leaves["x"] + leaves.get("residual", 0)
        y = total * F.silu(leaves["gate"]) if variant.gate == "before" else total
        y = y - y.mean(-1, keepdim=True) if variant.centered else y
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + EPSILON)
        y = y * (leaves["scale"] + variant.weight_offset) if variant.weight else y
        y = y + leaves.get("bias", 0)
        y = y * F.silu(leaves["gate"]) if variant.gate == "after" else y
        outputs, cotangents = [y, total][: len(self.outputs)], self.cotangents.values()
        gradients = torch.autograd.grad(
            outputs, [*leaves.values()], [t.double() for t in cotangents]
        )
        return [*outputs, *gradients]
