"""Mamba-2's scan, step by step, and the mixer around it."""

import math
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import kept_where, widener
from .conv import causal_conv1d_ref
from .gated import swiglu_ref
from .norm import rms_norm_ref
from .scan import softplus


def mamba_chunk_scan_combined_ref(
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
    wide, (batch, _, heads, size) = widener(x), x.shape
    delta = wide(dt) if dt_bias is None else wide(dt) + wide(dt_bias)
    delta = softplus(delta) if dt_softplus else delta
    least, most = (paddle.full_like(delta, limit) for limit in dt_limit)
    delta = paddle.where(delta < least, least, paddle.where(delta > most, most, delta))
    group_of_head = paddle.arange(heads) // (heads // B.shape[2])
    into, out_of = (wide(t).index_select(group_of_head, 2).unsqueeze(3).unbind(1) for t in (B, C))
    inputs = (delta.unsqueeze(3) * wide(x)).unsqueeze(4).unbind(1)
    exponents = (delta * wide(A)).unsqueeze([3, 4])
    # Paddle's exp of -inf is not quite 0.
    decays = (exponents.exp() * (exponents != -math.inf).astype(delta.dtype)).unbind(1)
    zero = paddle.zeros([batch, heads, size, B.shape[3]], delta.dtype)
    states, ys = [zero if initial_states is None else wide(initial_states)], []
    for t, decay in enumerate(decays):
        state = states[-1]
        if seq_idx is not None:
            continues = seq_idx[:, t] == (seq_idx[:, t - 1] if t else 0)
            state = kept_where(continues.reshape([batch, 1, 1, 1]), state)
        states.append(decay * state + inputs[t] * into[t])
        ys.append((states[-1] * out_of[t]).sum(3))
    y = paddle.stack(ys, 1)
    y = y if D is None else y + wide(D).reshape([heads, -1]) * wide(x)
    results = [as_dtype(y if z is None else y * F.silu(wide(z)), x.dtype)]
    results += states[-1:] if return_final_states else []
    if return_varlen_states and cu_seqlens is not None:
        runs = zip(cu_seqlens.tolist(), cu_seqlens.tolist()[1:], strict=False)
        results.append(paddle.concat([states[b] if b > a else zero for a, b in runs]).detach())
    return tuple(results) if len(results) > 1 else results[0]


def mamba_split_conv1d_scan_combined_ref(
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
    wide, heads, channels = widener(zxbcdt), A.shape[0], conv1d_weight.shape[0]
    inner = heads * (D.shape[1] if D.ndim == 2 else headdim)
    halves = zxbcdt.shape[-1] - inner - channels - heads
    *branch, z, xBC, dt = wide(zxbcdt).split([halves] * (halves > 0) + [inner, channels, heads], -1)
    filters = wide(conv1d_weight), wide(conv1d_bias)
    convolved: Any = causal_conv1d_ref(
        xBC.transpose([0, 2, 1]), *filters, seq_idx=seq_idx, activation=activation
    )
    x, B, C = convolved.transpose([0, 2, 1]).split([inner, *[(channels - inner) // 2] * 2], -1)
    x, B, C = (t.reshape([0, 0, n, -1]) for t, n in ((x, heads), (B, ngroups), (C, ngroups)))
    y, last = mamba_chunk_scan_combined_ref(
        *(
            x,
            dt,
            A,
            B,
            C,
            chunk_size,
            D,
            None,
            dt_bias,
            initial_states,
            seq_idx,
            None,
            True,
            dt_limit,
        ),
        return_final_states=True,
    )
    if rmsnorm_weight is None:
        y = y.flatten(2) * F.silu(z)
    else:
        options: Any = {"group_size": inner // ngroups, "norm_before_gate": norm_before_gate}
        y = rms_norm_ref(y.flatten(2), wide(rmsnorm_weight), rmsnorm_eps, gate=z, **options)
    y = paddle.concat([*map(swiglu_ref, branch), y], -1)
    y = y if outproj_weight is None else paddle.matmul(y, wide(outproj_weight), transpose_y=True)
    y = as_dtype(y if outproj_bias is None else y + wide(outproj_bias), zxbcdt.dtype)
    return (y, last) if return_final_states else y
