"""The selective scan and its update."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import kept_where, update_pool, widener

Parts = tuple[Tensor, Tensor | None]  # Real and imaginary; real numbers have None for the latter.


def _multiply(a: Parts, b: Parts) -> Parts:
    if a[1] is None or b[1] is None:
        return a[0] * b[0], None
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def softplus(x: Tensor) -> Tensor:
    # F.softplus takes log(1 + e^x), which loses a small result to rounding.
    return paddle.where(x > 20, x, paddle.log1p(paddle.exp(kept_where(~(x > 20), x))))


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
    wide, is_complex = widener(u), A.is_complex()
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
    dt = softplus(dt) if delta_softplus else dt
    dts, dtus = dt.unsqueeze(3).unbind(2), (dt * wide(u)).unsqueeze(3).unbind(2)
    (rate, turn), Bs, Cs = parts(A), at_each_step(B), at_each_step(C)
    zero = paddle.zeros([batch, channels, A.shape[1]], dt.dtype)
    h = (zero, zero if is_complex else None) if initial_state is None else parts(initial_state)
    order = range(length)[:: -1 if reverse else 1]
    ys = {}
    for t in order:
        decay = paddle.exp(dts[t] * rate)
        if seq_idx is not None and t != order[0]:
            continues = (seq_idx[:, t] == seq_idx[:, t - order.step]).reshape([batch, 1, 1])
            h = kept_where(continues, h[0]), None if h[1] is None else kept_where(continues, h[1])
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
    wide, states = widener(x), state.shape[-1]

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

    return update_pool(state, state_batch_indices, x, update_row)
