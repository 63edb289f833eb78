"""The arguments of a Mamba mixer, and their checks."""

from dataclasses import dataclass
from typing import NamedTuple

import paddle
from paddle import Tensor


class Inputs(NamedTuple):
    xz: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    x_weight: Tensor
    delta_weight: Tensor
    out_weight: Tensor
    A: Tensor
    B: Tensor | None
    C: Tensor | None
    D: Tensor | None
    delta_bias: Tensor | None
    B_bias: Tensor | None
    C_bias: Tensor | None
    B_rms: Tensor | None
    C_rms: Tensor | None
    delta_rms: Tensor | None
    seq_idx: Tensor | None


@dataclass(frozen=True)
class Options:
    delta_softplus: bool
    inputs_first: bool
    epsilon: float


def check_inputs(inputs: Inputs, out_bias: Tensor | None, inputs_first: bool) -> None:
    """Checks what no kernel sees whole; slicing would hide these mistakes."""

    def require_that(holds: bool, name: str, expected: str, tensor: Tensor) -> None:
        if not holds:
            shape = list(tensor.shape)
            raise ValueError(f"mamba_inner_fn: {name} must be {expected}, got shape {shape}")

    for name, tensor in [*inputs._asdict().items(), ("out_proj_bias", out_bias)]:
        if tensor is None:
            continue
        if name not in ("A", "B", "C") and paddle.is_complex(tensor):
            raise ValueError(f"mamba_inner_fn: {name} must be real, got {tensor.dtype}")
    require_that(inputs.A.ndim == 2, "A", "(channels, states)", inputs.A)
    channels, states = inputs.A.shape
    holds = inputs.xz.ndim == 3 and inputs.xz.shape[1] == 2 * channels
    require_that(holds, "xz", f"(batch, {2 * channels}, length)", inputs.xz)
    order = -1 if inputs_first else 1
    for name, weight, axis in (
        ("x_proj_weight", inputs.x_weight, 1),
        ("delta_proj_weight", inputs.delta_weight, 0),
        ("out_proj_weight", inputs.out_weight, 1),
    ):
        role = "inputs" if axis else "outputs"
        holds = weight.ndim == 2 and weight.shape[::order][axis] == channels
        require_that(holds, name, f"a matrix with {channels} {role}", weight)
    width = states * (2 if paddle.is_complex(inputs.A) else 1)
    least = inputs.delta_weight.shape[::order][1] + width * (
        (inputs.B is None) + (inputs.C is None)
    )
    holds = inputs.x_weight.shape[::order][0] >= least
    require_that(holds, "x_proj_weight", f"a matrix with at least {least} outputs", inputs.x_weight)
