"""Each operator in plain Paddle: slow, differentiable, and independent of the kernels.

They compute in float64 if their first tensor is float64, and otherwise in float32.
"""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from ._activation import is_silu
from ._autograd import as_dtype

Parts = tuple[Tensor, Tensor | None]  # Real and imaginary; real numbers have None for the latter.


def _widener(model: Tensor) -> Callable[[Tensor | None], Tensor]:
    dtype = paddle.float64 if model.dtype == paddle.float64 else paddle.float32
    return lambda tensor: as_dtype(tensor, dtype)


def _norm(
    centered: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    residual: Tensor | None = None,
    residual_in_fp32: bool = False,
    gate: Tensor | None = None,
    norm_before_gate: bool = True,
    group_size: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    wide, dtype = _widener(x), x.dtype if weight is None else weight.dtype
    gates_after = gate is not None and norm_before_gate
    if residual is not None:
        total = wide(x) + wide(residual)
        x = total if residual_in_fp32 or residual.dtype != x.dtype else as_dtype(total, x.dtype)
    y = wide(x) if gate is None or norm_before_gate else wide(x) * F.silu(wide(gate))
    y = y if group_size is None else y.unflatten(-1, [-1, group_size])
    y = y - y.mean(-1, keepdim=True) if centered else y
    y = y * paddle.rsqrt((y * y).mean(-1, keepdim=True) + epsilon)
    y = y if gates_after else wide(as_dtype(y, dtype))
    y = y if group_size is None else y.flatten(-2)
    y = y if weight is None else y * (wide(weight) + weight_offset)
    y = y if bias is None else y + wide(bias)
    y = as_dtype(y * F.silu(wide(gate)) if gates_after else y, dtype)
    return y if residual is None else (y, x)


def rms_norm_ref(
    x: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6, **options: Any
) -> Any:
    return _norm(False, x, weight, None, epsilon, **options)


def layer_norm_ref(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    **options: Any,
) -> Any:
    return _norm(True, x, weight, bias, epsilon, **options)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    wide, length, kept = _widener(x), x.shape[2], weight.shape[1] - 1

    def preceded(by: Tensor | None, tensor: Tensor, fill: int) -> Tensor:
        if kept == 0:
            return tensor
        by = paddle.full([*tensor.shape[:2], kept], fill, tensor.dtype) if by is None else by
        return paddle.concat([by, tensor], 2)

    inputs = preceded(wide(initial_states), wide(x), 0)
    ids = None if seq_idx is None else seq_idx.unsqueeze(1)
    out = 0 if bias is None else wide(bias).unsqueeze(1)
    for k, tap in enumerate(wide(weight).unbind(1)):
        term = inputs[:, :, k : k + length] * tap.unsqueeze(1)
        if ids is not None:
            term = term * wide(preceded(None, ids, -1)[:, :, k : k + length] == ids)
        out = out + term
    if ids is not None:
        out = out * wide(ids >= 0)
    out = as_dtype(F.silu(out) if is_silu(activation) else out, x.dtype)
    if not return_final_states:
        return out
    final_states = inputs[:, :, length:].astype(x.dtype)
    if final_states_out is not None:
        _overwrite(final_states_out, final_states)
    return out, final_states


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    wide, size, kept = _widener(x), conv_state.shape[2], weight.shape[1] - 1
    steps = wide(x if x.ndim == 3 else x.unsqueeze(2))

    def update_row(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        # Turning a ring so that its next slot comes first makes it an ordinary, shifting state.
        turn = 0 if cache_seqlens is None else int(cache_seqlens[row])
        new = steps[row : row + 1]
        known = paddle.concat([paddle.roll(state, -turn, 2), new], 2)
        out = causal_conv1d_ref(known[:, :, size - kept :], weight, bias, activation=activation)
        turn = 0 if cache_seqlens is None else turn + new.shape[2]
        return out[:, :, kept:], paddle.roll(known[:, :, new.shape[2] :], turn, 2)  # type: ignore[call-overload]

    return _update_pool(conv_state, conv_state_indices, x, update_row)


def _overwrite(target: Tensor, values: Tensor) -> None:
    with paddle.no_grad():
        target[...] = as_dtype(values.detach(), target.dtype)


def _update_pool(
    pool: Tensor,
    indices: Tensor | None,
    x: Tensor,
    update_row: Callable[[int, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """Gives each row its slot's state, stores the new one, and returns the outputs, like x."""
    wide = _widener(x)
    states = list(paddle.split(wide(pool), pool.shape[0]))
    outputs = []
    for row, slot in enumerate(range(x.shape[0]) if indices is None else indices.tolist()):
        out = paddle.zeros_like(wide(x)[row])
        if 0 <= slot < len(states):
            out, states[slot] = update_row(row, states[slot])
        outputs.append(out.reshape(x.shape[1:]))
    _overwrite(pool, paddle.concat(states))
    return as_dtype(paddle.stack(outputs), x.dtype)


def _multiply(a: Parts, b: Parts) -> Parts:
    if a[1] is None or b[1] is None:
        return a[0] * b[0], None
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _softplus(x: Tensor) -> Tensor:
    # F.softplus takes log(1 + e^x), which loses a small result to rounding.
    return paddle.where(x > 20, x, paddle.log1p(paddle.exp(x.clip(max=21))))


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    reverse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    wide, is_complex = _widener(u), A.is_complex()
    batch, channels, length = u.shape

    def parts(tensor: Tensor) -> Parts:
        return (wide(tensor.real()), wide(tensor.imag())) if is_complex else (wide(tensor), None)

    def at_each_step(selection: Tensor) -> list[Parts]:
        if selection.ndim == 2:
            return [parts(selection)] * length
        grouped = wide(selection if selection.ndim == 4 else selection.unsqueeze(1))
        groups = grouped.shape[1]
        if groups > 1:
            grouped = grouped.index_select(paddle.arange(channels) // (channels // groups), axis=1)
        steps = grouped.unbind(3)
        if is_complex:
            return list(zip(steps[::2], steps[1::2], strict=True))
        return [(step, None) for step in steps]

    dt = wide(delta) if delta_bias is None else wide(delta) + wide(delta_bias).unsqueeze(1)
    dt = _softplus(dt) if delta_softplus else dt
    dts, dtus = dt.unsqueeze(3).unbind(2), (dt * wide(u)).unsqueeze(3).unbind(2)
    (rate, turn), Bs, Cs = parts(A), at_each_step(B), at_each_step(C)
    zero = paddle.zeros([batch, channels, A.shape[1]], dt.dtype)
    h = (zero, zero if is_complex else None) if initial_state is None else parts(initial_state)
    order = range(length)[:: -1 if reverse else 1]
    ys = {}
    for t in order:
        decay = paddle.exp(dts[t] * rate)
        if seq_idx is not None and t != order[0]:
            decay = decay * wide(seq_idx[:, t] == seq_idx[:, t - order.step]).reshape([batch, 1, 1])
        if turn is None:
            h = decay * h[0] + dtus[t] * Bs[t][0], None
        else:
            angle = dts[t] * turn
            real, imaginary = _multiply((decay * angle.cos(), decay * angle.sin()), h)
            h = real + dtus[t] * Bs[t][0], imaginary + dtus[t] * Bs[t][1]
        ys[t] = _multiply(Cs[t], h)[0].sum(2)
    y = paddle.stack([ys[t] for t in range(length)], 2) * (2 if is_complex else 1)
    if D is not None:
        y = y + wide(D).unsqueeze(1) * wide(u)
    out = as_dtype(y if z is None else y * F.silu(wide(z)), u.dtype)
    return (out, paddle.complex(*h) if is_complex else h[0]) if return_last_state else out


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    wide, states = _widener(x), state.shape[-1]

    def update_row(row: int, slot: Tensor) -> tuple[Tensor, Tensor]:
        # Heads are runs of channels, so this is a scan of length 1.
        u, delta, gate = (t if t is None else wide(t)[row].reshape([1, -1, 1]) for t in (x, dt, z))
        skip, bias = (t if t is None else t.flatten() for t in (D, dt_bias))
        into, out_of = (wide(t)[row].reshape([1, -1, states, 1]) for t in (B, C))
        out, last = selective_scan_ref(
            *(u, delta, A.reshape([-1, states]), into, out_of, skip, gate, bias, dt_softplus, True),
            initial_state=slot.reshape([1, -1, states]),
        )
        return out, last.reshape(slot.shape)

    return _update_pool(state, state_batch_indices, x, update_row)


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
    wide = _widener(xz)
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
