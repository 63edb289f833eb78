"""Depthwise causal convolution."""

import paddle
from paddle import Tensor

from ._activation import is_silu
from ._runtime import autograd
from ._runtime.amp import as_dtype
from ._runtime.arguments import public, public_in_eager_mode
from ._runtime.loading import native, require_installed
from ._runtime.operator import KernelOperator

# PaddleNLP imports this module whatever the model, so the extension loads only when it is used.
require_installed("causal_conv1d_cuda_pd")
_convolve = KernelOperator("causal_conv1d_cuda_pd", "causal_conv1d")
_update = KernelOperator("causal_conv1d_cuda_pd", "conv_step")


@public
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves x (batch, channels, length) with weight (channels, width), looking only back.

    `seq_idx` (batch, length) keeps packed sequences apart; a negative id marks padding. The states
    (batch, channels, width - 1) are the inputs before the first step and up to the last one.
    """
    silu = is_silu(activation)
    if seq_idx is not None and return_final_states:
        raise ValueError("causal_conv1d: return_final_states must be False when seq_idx is given")
    initial_states = as_dtype(initial_states, x.dtype)
    if return_final_states and final_states_out is not None:
        return _into_buffer(x, weight, bias, initial_states, silu, final_states_out)
    out, last = _convolve(x, weight, bias, initial_states, seq_idx, return_final_states, silu, None)
    return (out, last) if return_final_states else out


def _into_buffer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    buffer: Tensor,
) -> tuple[Tensor, Tensor]:
    if not paddle.in_dynamic_mode():
        out, last = _convolve(x, weight, bias, initial, None, True, silu, None)
        paddle.assign(as_dtype(last, buffer.dtype), buffer)
        return out, last
    if initial is not None and autograd.needs_gradient((x, weight, bias, initial)):
        initial = initial.clone()  # They may be one buffer, and the backward needs the old values.
    out, last = _convolve(x, weight, bias, initial, None, True, silu, buffer.detach())
    if autograd.needs_gradient([buffer]) and not buffer.is_leaf:
        autograd.rebase(buffer, last)
    return out, buffer if last.stop_gradient else last


@public_in_eager_mode
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves new steps x (batch, channels[, length]), and moves them into `conv_state`.

    With `cache_seqlens` (batch) the state is a ring. `conv_state_indices` (batch) picks each row's
    slot in a larger pool; a row whose index is outside the pool gets zeros and changes nothing.
    """
    silu = is_silu(activation)
    if autograd.is_eager_without_grad():  # The same binding, for 5% less host time.
        return native("causal_conv1d_cuda_pd").causal_conv1d_update(
            x, conv_state, weight, bias, silu, cache_seqlens, conv_state_indices
        )
    return _update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices, silu)[0]
