"""Depthwise causal convolution."""

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._activation import is_silu
from ._autograd import as_dtype, needs_gradient, restore, save, select_gradients
from ._extensions import on_first_use, require
from ._layout import in_layout_of
from ._registered import or_placeholder, run_operator

_kernels = on_first_use("causal_conv1d_cuda_pd")


class _CausalConv1d(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, final_states: dict[str, Tensor], silu: bool, *inputs: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The final states' buffer comes in a dict, or PyLayer would take it for an input."""
        ctx.silu = silu
        save(ctx, inputs)
        out = _kernels.causal_conv1d_fwd(*inputs, final_states.get("buffer"), silu)
        return (out, final_states["buffer"].detach()) if final_states else out

    @staticmethod
    def backward(
        ctx: PyLayerContext, dout: Tensor | None, dfinal: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        x, weight, bias, seq_idx, initial = restore(ctx)
        dout = in_layout_of(x, paddle.zeros_like(x) if dout is None else dout)
        has_initial = initial is not None
        dx, dweight, dbias, dinitial = _kernels.causal_conv1d_bwd(
            x, weight, bias, dout, seq_idx, initial, dfinal, None, has_initial, ctx.silu
        )
        return select_gradients(ctx, (dx, dweight, dbias, None, dinitial))


@paddle.jit.not_to_static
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
    final_states = final_states_out if return_final_states else None
    if not paddle.in_dynamic_mode():
        out, last = _in_graph(x, weight, bias, initial_states, seq_idx, return_final_states, silu)
        if final_states is not None:
            paddle.assign(as_dtype(last, final_states.dtype), final_states)
        return (out, last) if return_final_states else out
    if return_final_states and final_states is None:
        final_states = _empty_states(x, weight)
    if not needs_gradient((x, weight, bias, initial_states)):
        inputs = (x, weight, bias, seq_idx, initial_states)
        out = _kernels.causal_conv1d_fwd(*inputs, final_states, silu)
        return (out, final_states) if return_final_states else out
    if initial_states is not None and final_states_out is not None:
        initial_states = (
            initial_states.clone()
        )  # They may be one buffer; the backward needs the old.
    buffer = {"buffer": final_states} if return_final_states else {}
    return _CausalConv1d.apply(buffer, silu, x, weight, bias, seq_idx, initial_states)


def _in_graph(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    has_final_states: bool,
    silu: bool,
) -> list[Tensor]:
    require("causal_conv1d_cuda_pd")
    inputs = {"x": x, "weight": weight, "bias": or_placeholder(bias)}
    inputs |= {"initial_states": or_placeholder(initial_states), "seq_idx@OPTIONAL": seq_idx}
    attributes = {"has_bias": bias is not None, "has_initial_states": initial_states is not None}
    attributes |= {"has_final_states": bool(has_final_states), "silu": silu}
    return run_operator("paddle_kernels_causal_conv1d", inputs, attributes, ("out", "final_states"))


def _empty_states(x: Tensor, weight: Tensor) -> Tensor:
    shape = [*x.shape[:2], max(weight.shape[-1] - 1, 0)]
    return paddle._C_ops.empty(shape, x.dtype, x.place)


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
    return _kernels.causal_conv1d_update(
        x, conv_state, weight, bias, is_silu(activation), cache_seqlens, conv_state_indices
    )
