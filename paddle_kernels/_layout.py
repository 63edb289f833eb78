"""The two layouts of a (batch, channel, step) tensor, told apart by strides."""

from paddle import Tensor

SWAP_LAST = [0, 2, 1]


def is_channel_last(tensor: Tensor) -> bool:
    _, per_channel, per_step = tensor.strides
    return bool(per_channel < per_step)


def in_layout_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Copies `tensor` only if its layout is not the model's."""
    if is_channel_last(tensor) == is_channel_last(model) or min(tensor.shape) == 0:
        return tensor
    order = SWAP_LAST if is_channel_last(model) else [0, 1, 2]
    # `contiguous` changes the object that it is called on, so give it a view of our own.
    return tensor.transpose(order).contiguous().transpose(order)
