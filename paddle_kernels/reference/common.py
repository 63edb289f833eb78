"""What the references share."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from .._runtime.amp import as_dtype


def widener(model: Tensor) -> Callable[[Tensor | None], Tensor]:
    dtype = paddle.float64 if model.dtype == paddle.float64 else paddle.float32
    return lambda tensor: as_dtype(tensor, dtype)


def overwrite(target: Tensor, values: Tensor) -> None:
    with paddle.no_grad():
        target[...] = as_dtype(values.detach(), target.dtype)


def update_pool(
    pool: Tensor,
    indices: Tensor | None,
    x: Tensor,
    update_row: Callable[[int, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """Gives each row its slot's state, stores the new one, and returns the outputs, like x."""
    wide = widener(x)
    states = list(paddle.split(wide(pool), pool.shape[0]))
    outputs = []
    for row, slot in enumerate(range(x.shape[0]) if indices is None else indices.tolist()):
        out = paddle.zeros_like(wide(x)[row])
        if 0 <= slot < len(states):
            out, states[slot] = update_row(row, states[slot])
        outputs.append(out.reshape(x.shape[1:]))
    overwrite(pool, paddle.concat(states))
    return as_dtype(paddle.stack(outputs), x.dtype)


def kept_where(condition: Tensor | None, tensor: Tensor) -> Tensor:
    """Zero elsewhere, even in place of a NaN. Without a condition, all of it."""
    if condition is None:
        return tensor
    return paddle.where(condition.expand(tensor.shape), tensor, paddle.zeros_like(tensor))
