"""The Mamba mixer."""

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener
from .conv import causal_conv1d_ref
from .norm import rms_norm_ref
from .scan import selective_scan_ref


def mamba_inner_ref(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    is_paddle_linear: bool = False,
    *,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
    seq_idx: Tensor | None = None,
) -> Tensor:
    wide = widener(xz)
    rank = delta_proj_weight.shape[0 if is_paddle_linear else 1]
    states, parts = A.shape[1], 2 if A.is_complex() else 1

    def linear(rows: Tensor, weight: Tensor) -> Tensor:
        return paddle.matmul(rows, wide(weight), transpose_y=not is_paddle_linear)

    def adjusted(rows: Tensor, bias: Tensor | None, rms_weight: Tensor | None) -> Tensor:
        rows = rows if bias is None else rows + wide(bias)
        return rows if rms_weight is None else rms_norm_ref(rows, wide(rms_weight), b_c_dt_rms_eps)

    def per_step(rows: Tensor) -> Tensor:
        return rows.reshape([0, 0, states, parts]).transpose([0, 2, 1, 3]).flatten(2)

    x, z = wide(xz).chunk(2, 1)
    weight = conv1d_weight.flatten(1)
    u: Tensor = causal_conv1d_ref(x, weight, conv1d_bias, activation="silu", seq_idx=seq_idx)
    projected = linear(u.transpose([0, 2, 1]), x_proj_weight)
    delta = adjusted(linear(projected[:, :, :rank], delta_proj_weight), None, dt_rms_weight)
    width = states * parts
    if B is None:
        B = per_step(adjusted(projected[:, :, rank : rank + width], B_proj_bias, b_rms_weight))
    if C is None:
        C = per_step(adjusted(projected[:, :, -width:], C_proj_bias, c_rms_weight))
    y: Tensor = selective_scan_ref(
        u, delta.transpose([0, 2, 1]), A, B, C, D, z, delta_bias, delta_softplus, seq_idx=seq_idx
    )
    out = linear(y.transpose([0, 2, 1]), out_proj_weight)
    return as_dtype(adjusted(out, out_proj_bias, None), xz.dtype)
