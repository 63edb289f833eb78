"""One scan with random inputs, and its results from us, from mamba-ssm and from float64."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from .checks import in_float64, in_layout, normal, poisoned_like
from .entry_points import Kernels
from .shapes import SCAN_STATES
from .timing import Call

Tensors = dict[str, torch.Tensor]
_PER_CHANNEL = {"u": 1, "delta": 1, "z": 1, "A": 0, "D": 0, "delta_bias": 0}  # The channel axis.


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype = torch.bfloat16
    states: int = SCAN_STATES
    groups: int = 1
    gated: bool = True
    # The ranges of dt and of -A; by default those with which Mamba starts training.
    dt: tuple[float, float] = (1e-3, 1e-1)
    rate: tuple[float, float] = (1, 16)


@dataclass(frozen=True)
class Run:
    forward: Call
    backward: Call
    results: Tensors  # out, then the gradient of each input.
    held_bytes: int  # Kept for the backward, beyond the inputs.


def _log_uniform(bounds: tuple[float, float], *shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda").uniform_(*map(math.log, bounds)).exp()


class _Recurrence(torch.autograd.Function):
    """h_t = a_t * h_{t-1} + b_t along the last axis, by doubling."""

    @staticmethod
    def solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        a, h = a.clone(), b.clone()
        for shift in (1 << level for level in range((b.shape[-1] - 1).bit_length())):
            h[..., shift:] += a[..., shift:] * h[..., :-shift]
            a[..., shift:] = a[..., shift:] * a[..., :-shift]
        return h

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        h = _Recurrence.solve(a, b)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx: Any, dh: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        a, h = ctx.saved_tensors
        g = _Recurrence.solve(a.roll(-1, -1).flip(-1), dh.flip(-1)).flip(-1)
        return g * F.pad(h[..., :-1], (1, 0)), g


class Problem:
    def __init__(self, shape: tuple[int, ...], variant: Variant) -> None:
        self.shape, self.variant = shape, variant
        batch, channels, length = shape
        selection = (batch, variant.groups, variant.states, length)
        self.dout = normal(*shape, dtype=variant.dtype)
        self.inputs = {
            "u": normal(*shape, dtype=variant.dtype),
            "delta": normal(*shape, dtype=variant.dtype) / 2,
            "A": -_log_uniform(variant.rate, channels, variant.states),
            "B": normal(*selection, dtype=variant.dtype),
            "C": normal(*selection, dtype=variant.dtype),
            "D": normal(channels, dtype=torch.float32),
            "delta_bias": _log_uniform(variant.dt, channels).expm1().log(),
        }
        if variant.gated:
            self.inputs["z"] = normal(*shape, dtype=variant.dtype)

    def ours(self, kernels: Kernels, layout: str, **options: object) -> Run:
        inputs = {k: in_layout(t, layout) if t.ndim > 2 else t for k, t in self.inputs.items()}
        common: dict[str, object] = dict(
            zip(("batch", "channels", "length"), self.shape, strict=True)
        )
        common |= {
            "states": self.variant.states,
            "groups": self.variant.groups,
            **inputs,
            **options,
        }
        checkpoints = torch.empty(kernels.checkpoint_floats(**common), device="cuda")
        common |= {"delta_softplus": 1, "checkpoints": checkpoints if len(checkpoints) else None}
        out = poisoned_like(inputs["u"])
        gradients = {f"d{name}": poisoned_like(tensor) for name, tensor in inputs.items()}
        return Run(
            kernels.bind("scan_forward", **common, out=out),
            kernels.bind("scan_backward", **common, dout=in_layout(self.dout, layout), **gradients),
            {"out": out, **gradients},
            checkpoints.nbytes,
        )

    def mamba_ssm(self) -> Run:
        import selective_scan_cuda as peer

        names = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")
        inputs = [self.inputs.get(name) for name in names]
        ungated, x, *gated = peer.fwd(*inputs, True)
        kept = ungated if gated else None

        def backward() -> list[torch.Tensor]:
            return peer.bwd(*inputs, self.dout, x, kept, None, True, False)

        results = dict(zip((f"d{name}" for name in self.inputs), backward(), strict=True))
        return Run(
            lambda: peer.fwd(*inputs, True),
            backward,
            {"out": gated[0] if gated else ungated, **results},
            x.nbytes + (ungated.nbytes if gated else 0),
        )

    def exact(
        self, seq_idx: torch.Tensor | None = None, reverse: bool = False
    ) -> list[torch.Tensor]:
        """The results in float64, computed a few channels at a time."""
        batch, channels, length = self.shape
        per_group = channels // self.variant.groups
        at_once = max(1, (1 << 27) // (batch * length * self.variant.states))
        out = torch.empty_like(self.dout, dtype=torch.float64)
        gradients = {k: torch.zeros_like(t, dtype=torch.float64) for k, t in self.inputs.items()}

        def ordered(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.flip(-1) if reverse else tensor

        continues = 1 if seq_idx is None else ordered(seq_idx) == ordered(seq_idx).roll(1, -1)
        for group in range(self.variant.groups):
            for first in range(group * per_group, (group + 1) * per_group, at_once):
                count = min(at_once, (group + 1) * per_group - first)
                windows = {k: (axis, first, count) for k, axis in _PER_CHANNEL.items()}
                windows |= {"B": (1, group, 1), "C": (1, group, 1)}
                leaves = in_float64([t.narrow(*windows[k]) for k, t in self.inputs.items()])
                u, delta, A, B, C, D, bias, *z = leaves
                dt = F.softplus(delta + bias[:, None], threshold=40)[:, :, None]
                decay = ordered(torch.exp(dt * A[..., None]))
                if isinstance(continues, torch.Tensor):
                    decay = decay * continues[:, None, None]
                h = ordered(_Recurrence.apply(decay, ordered(dt * u[:, :, None] * B)))
                y = ((h * C).sum(2) + D[:, None] * u) * (F.silu(z[0]) if z else 1)
                out.narrow(1, first, count).copy_(y.detach())
                parts = torch.autograd.grad(y, leaves, self.dout.narrow(1, first, count).double())
                for name, part in zip(self.inputs, parts, strict=True):
                    gradients[name].narrow(*windows[name]).add_(part)
        return [out, *gradients.values()]
