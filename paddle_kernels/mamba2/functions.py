"""The scan, alone and with the rest of a mixer."""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_kernels

from .._runtime.amp import WithoutAmp, amp_dtype, as_dtype, matmul_dtype
from .._runtime.arguments import MissingArgumentError, public, require_dense
from .._runtime.operator import KernelOperator
from .columns import Columns
from .pieces import join

_scan = KernelOperator("mamba2", "mamba_chunk_scan_combined")
_LARGEST = float(np.finfo(np.float32).max)  # Stands for no limit.


@public
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: object = None,
) -> Any:
    """Runs S = exp(dt * A) * S + dt * outer(x, B) in each head; gives (S @ C + D * x) * silu(z).

    x and z are (batch, length, heads, head size), dt is (batch, length, heads), and B and C are
    (batch, length, groups, states). `chunk_size` and `state_dtype` change nothing.
    """
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("mamba_chunk_scan_combined: return_varlen_states needs cu_seqlens")
    least, most = max(dt_limit[0], -_LARGEST), min(dt_limit[1], _LARGEST)
    bounds = cu_seqlens if return_varlen_states else None
    if dtype := amp_dtype():
        x = as_dtype(x, dtype)
    y, *states = _scan(
        x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, bounds, dt_softplus, least, most
    )
    is_wanted = return_final_states, return_varlen_states
    wanted = [state for state, flag in zip(states, is_wanted, strict=True) if flag]
    return (y, *wanted) if wanted else y


@public
def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: object = None,
) -> Any:
    """Convolves xBC, scans, gates by z within the norm if there is one, and projects.

    zxbcdt is (batch, length, [a SwiGLU's two halves,] z, x, B, C, dt). As in mamba-ssm,
    `outproj_weight` is (outputs, inputs).
    """
    op = "mamba_split_conv1d_scan_combined"
    require_dense(op, locals())
    if dt_bias is None:
        raise MissingArgumentError(f"{op}: dt_bias must be a tensor, got None")
    columns = Columns.of(op, zxbcdt, conv1d_weight, D, headdim, ngroups)
    dtype = amp_dtype() or zxbcdt.dtype
    with WithoutAmp():
        branch, z, xBC, dt = columns.split(as_dtype(zxbcdt, dtype))
        convolved: Any = paddle_kernels.causal_conv1d_fn(
            xBC.transpose([0, 2, 1]), conv1d_weight, conv1d_bias, seq_idx, activation=activation
        )
        x, B, C = columns.split_convolved(convolved.transpose([0, 2, 1]))
        gate = columns.by_head(z) if rmsnorm_weight is None else None
        y, last = mamba_chunk_scan_combined(
            *(x, dt, A, B, C, chunk_size, D, gate, dt_bias, initial_states, seq_idx),
            dt_softplus=True,
            dt_limit=dt_limit,
            return_final_states=True,
        )
        y = join(y)
        if rmsnorm_weight is not None:
            options = rmsnorm_eps, columns.inner // ngroups, norm_before_gate
            y = paddle_kernels.rmsnorm_fn(y, rmsnorm_weight, None, z, *options)
        if branch is not None:
            y = join(paddle_kernels.swiglu(branch), y)
        if outproj_weight is not None:
            y = _projected(op, y, outproj_weight, outproj_bias, dtype)
        elif outproj_bias is not None:
            raise ValueError(f"{op}: outproj_weight must be a tensor, got None, as there is a bias")
    return (y, last) if return_final_states else y


def _projected(
    op: str, y: Tensor, weight: Tensor, bias: Tensor | None, dtype: paddle.dtype
) -> Tensor:
    if weight.ndim != 2 or weight.shape[1] != y.shape[-1] or not paddle.is_floating_point(weight):
        raise ValueError(
            f"{op}: outproj_weight must be floats of shape [outputs, {y.shape[-1]}], "
            f"got {weight.dtype} of shape {weight.shape}"
        )
    if bias is not None and not (bias.shape == weight.shape[:1] and paddle.is_floating_point(bias)):
        raise ValueError(f"{op}: outproj_bias must be {weight.shape[0]} floats, got {bias.shape}")
    wide = matmul_dtype(y, dtype)
    y = paddle.matmul(as_dtype(y, wide), as_dtype(weight, wide), transpose_y=True)
    return as_dtype(y if bias is None else y + as_dtype(bias, wide), dtype)
