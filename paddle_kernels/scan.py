"""The selective scan, and its single step for decoding."""

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._autograd import as_dtype, needs_gradient, restore, save, select_gradients
from ._extensions import on_first_use, require
from ._registered import or_placeholder, run_operator

_kernels = on_first_use("selective_scan_cuda_pd._native")


class _SelectiveScan(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, options: dict[str, bool], *inputs: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        ctx.flags = options["softplus"], options["reverse"]
        out, last, checkpoints = _kernels.scan_forward(*inputs, *ctx.flags, options["last"], True)
        save(ctx, inputs, checkpoints)
        return (out, last) if options["last"] else out

    @staticmethod
    def backward(
        ctx: PyLayerContext, dout: Tensor | None, dlast: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        *inputs, checkpoints = restore(ctx)
        dout = paddle.zeros_like(inputs[0]) if dout is None else dout
        # The last result, the output that was not asked for, stands in for seq_idx's gradient.
        results = _kernels.scan_backward(*inputs, *ctx.flags, checkpoints, dout, dlast, None, False)
        return select_gradients(ctx, results)


@paddle.jit.not_to_static
def selective_scan_fn(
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
    """Runs h = exp(dt * A) * h + dt * u * B and returns (sum(C * h) + D * u) * silu(z).

    u, delta and z are (batch, channels, length), and A is (channels, states). B and C are like A,
    or (batch, [groups,] states, length). The state starts from `initial_state`, restarts from zero
    where `seq_idx` (batch, length) changes, and with `reverse` runs from the last step.
    """
    dtype = u.dtype
    mixed = any(tensor is not None and tensor.dtype != dtype for tensor in (delta, z))
    if mixed:
        u, delta, z = (as_dtype(tensor, paddle.float32) for tensor in (u, delta, z))
    inputs = (u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx)
    if not paddle.in_dynamic_mode():
        out, last, _ = _in_graph(inputs, delta_softplus, reverse, return_last_state)
    elif needs_gradient(inputs):
        options = {"softplus": delta_softplus, "reverse": reverse, "last": return_last_state}
        results = _SelectiveScan.apply(options, *inputs)
        out, last = results if return_last_state else (results, None)
    else:
        flags = (delta_softplus, reverse, return_last_state, False)
        out, last, _ = _kernels.scan_forward(*inputs, *flags)
    out = as_dtype(out, dtype)
    return (out, last) if return_last_state else out


def _in_graph(
    tensors: Sequence[Tensor | None], softplus: bool, reverse: bool, has_last_state: bool
) -> list[Tensor]:
    require("selective_scan_cuda_pd")
    *floats, seq_idx = tensors
    names = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state")
    inputs = dict(zip(names, map(or_placeholder, floats), strict=True))
    attributes = {
        "given": sum(1 << bit for bit, tensor in enumerate(floats[5:]) if tensor is not None),
        "delta_softplus": bool(softplus),
        "reverse": bool(reverse),
        "has_last_state": bool(has_last_state),
        "has_checkpoints": needs_gradient(floats),
    }
    outputs = ("out", "last_state", "checkpoints")
    inputs["seq_idx@OPTIONAL"] = seq_idx
    return run_operator("paddle_kernels_selective_scan", inputs, attributes, outputs)


def selective_state_update(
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
    """One step of the scan; updates `state` (batch, [heads,] channels, states) in place.

    `state_batch_indices` (batch) picks each row's slot in a larger pool; a row whose index is
    outside the pool gets zeros and changes nothing.
    """
    return _kernels.state_update(
        state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices
    )
