"""The two layouts of a (batch, channel, step) tensor, told apart by strides."""

import paddle
from paddle import Tensor

SWAP_LAST = [0, 2, 1]


def is_channel_last(tensor: Tensor) -> bool:
    _, per_channel, per_step = tensor.strides
    return bool(abs(per_channel) < abs(per_step))


def empty_in_layout(model: Tensor, channel_last: bool) -> Tensor:
    order = SWAP_LAST if channel_last else [0, 1, 2]
    shape = [model.shape[axis] for axis in order]
    return paddle._C_ops.empty(shape, model.dtype, model.place).transpose(order)
