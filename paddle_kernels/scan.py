"""The selective scan, and its single step for decoding."""

import paddle
from paddle import Tensor

from ._runtime.amp import as_dtype
from ._runtime.arguments import public, public_in_eager_mode
from ._runtime.autograd import is_eager_without_grad, needs_gradient
from ._runtime.loading import require_installed
from ._runtime.operator import KernelOperator

# PaddleNLP imports this module whatever the model, so the extension loads only when it is used.
require_installed("selective_scan_cuda_pd")
_scan = KernelOperator("selective_scan_cuda_pd", "selective_scan")
_update = KernelOperator("selective_scan_cuda_pd", "selective_state_update")


@public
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
    has_checkpoints = needs_gradient(inputs)
    out, last, _ = _scan(*inputs, delta_softplus, reverse, return_last_state, has_checkpoints)
    out = as_dtype(out, dtype)
    return (out, last) if return_last_state else out


@public_in_eager_mode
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
    run = _update.forward if is_eager_without_grad() else _update  # For less host time.
    return run(state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, dt_softplus)[0]
