"""A gated MLP's work, with its activation and product in one pass."""

from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

import paddle_kernels

from .._runtime.amp import as_dtype
from .call import Call
from .projections import can_bypass, project_gated, share_input
from .stock import is_servable, is_stock, is_unobserved, kind_of, replaced_among

_SILU, _GELU = 0, 1  # As in ops/gated/gated.h.
ACTIVATIONS: dict[int | None, str] = {_SILU: "silu", _GELU: "gelu"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def obstacle(layer: Layer) -> str | None:
    if activation_of(layer) is None:
        return "its activation is neither the library's SiLU nor its exact GELU"
    return replaced_among(layer, "swiglu", "fused_swiglu")


def apply(call: Call) -> None:
    if is_servable(call.input) and (activation := activation_of(call.layer)) is not None:
        call.replacement = partial(_forward, call.input, activation)


def activation_of(layer: Layer) -> int | None:
    if (kind := kind_of(layer)) == "gemma.GemmaMLP":
        return _GELU
    if kind == "llama.LlamaMLP":
        return _SILU
    function = layer.act_fn
    if vars(layer).get("fuse_swiglu"):
        return _SILU if kind == "formers.MLP" or is_stock(function) else None
    if not is_unobserved(function):
        return None
    if (name := type(function).__name__) == "GELUActivation":
        return _GELU if is_stock(function.act) else None
    return _SILU if name in ("SiLUActivation", "Silu") else None


def projections_of(layer: Layer) -> tuple[str, ...]:
    """The names of gate, up and down, or of the first two in one and down."""
    settings = vars(layer)
    if settings.get("fuse_attention_ffn") and "gate_up_fused_proj" in layer._sub_layers:
        return "gate_up_fused_proj", "down_proj"
    if settings.get("fuse_up_gate"):
        return layer.gate_up_proj_name, "down_proj"
    return ("w1", "w3", "w2") if kind_of(layer) == "mixtral.MixtralMLP" else _PROJECTIONS


def _forward(x: Tensor, activation: int, layer: Layer, *_: Any, **__: Any) -> Tensor:
    *names, last = projections_of(layer)
    if len(names) == 1:
        gate, up = getattr(layer, names[0])(x), None
    else:
        shared = share_input(x, layer, names)
        gate, up = ((shared.get(name) or getattr(layer, name))(x) for name in names)
        if gate.dtype != up.dtype:  # Under AMP, an adapter may widen one of them.
            gate, up = as_dtype(gate, paddle.float32), as_dtype(up, paddle.float32)
    if can_bypass(down := getattr(layer, last), gate):
        return project_gated(down, gate, up, activation)
    return down((paddle_kernels.swiglu if activation == _SILU else paddle_kernels.geglu)(gate, up))
