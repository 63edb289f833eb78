"""The causal convolution and its update."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._activation import is_silu
from .._runtime.amp import as_dtype
from .common import kept_where, overwrite, update_pool, widener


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
    wide, length, kept = widener(x), x.shape[2], weight.shape[1] - 1

    def preceded(by: Tensor | None, tensor: Tensor, fill: int) -> Tensor:
        if kept == 0:
            return tensor
        by = paddle.full([*tensor.shape[:2], kept], fill, tensor.dtype) if by is None else by
        return paddle.concat([by, tensor], 2)

    inputs = preceded(wide(initial_states), wide(x), 0)
    ids = None if seq_idx is None else seq_idx.unsqueeze(1)
    out = 0 if bias is None else wide(bias).unsqueeze(1)
    for k, tap in enumerate(wide(weight).unbind(1)):
        window = inputs[:, :, k : k + length]
        # Selected before and after the product, so that neither pass multiplies a NaN by zero.
        counts = (
            None
            if ids is None
            else (preceded(None, ids, -1)[:, :, k : k + length] == ids) & (ids >= 0)
        )
        out = out + kept_where(counts, kept_where(counts, window) * tap.unsqueeze(1))
    out = kept_where(None if ids is None else ids >= 0, out)
    out = as_dtype(F.silu(out) if is_silu(activation) else out, x.dtype)
    if not return_final_states:
        return out
    # Paddle 2.6 crashes on the gradient of an empty slice.
    final_states = (inputs if kept else inputs.detach())[:, :, length:].astype(x.dtype)
    if final_states_out is not None:
        overwrite(final_states_out, final_states)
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
    wide, size, kept = widener(x), conv_state.shape[2], weight.shape[1] - 1
    steps = wide(x if x.ndim == 3 else x.unsqueeze(2))

    def update_row(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        # Turning a ring so that its next slot comes first makes it an ordinary, shifting state.
        turn = 0 if cache_seqlens is None else int(cache_seqlens[row])
        new = steps[row : row + 1]
        known = paddle.concat([paddle.roll(state, -turn, 2), new], 2)
        out = causal_conv1d_ref(known[:, :, size - kept :], weight, bias, activation=activation)
        turn = 0 if cache_seqlens is None else turn + new.shape[2]
        return out[:, :, kept:], paddle.roll(known[:, :, new.shape[2] :], turn, 2)  # type: ignore[call-overload]

    return update_pool(conv_state, conv_state_indices, x, update_row)
