"""Checks of what is read from a checkpoint."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

FLOATS = ("float32", "float16", "bfloat16")


def check_format(op: str, bits: object, group_size: object) -> None:
    if bits not in (4, 8):
        raise ValueError(f"{op}: bits must be 4 or 8, got {bits!r}")
    if group_size not in (32, 64, 128, None):
        raise ValueError(f"{op}: group_size must be 32, 64, 128 or None, got {group_size!r}")


def checked(
    op: str, name: str, value: object, shape: Sequence[int | None], dtypes: Sequence[str]
) -> Tensor:
    """An array becomes a tensor. A size of None may be any."""
    if value is None:
        raise ValueError(f"{op}: {name} is missing")
    if not isinstance(value, Tensor | np.ndarray):
        raise TypeError(f"{op}: {name} must be a tensor or an array, got {type(value).__name__}")
    tensor = value.detach() if isinstance(value, Tensor) else paddle.to_tensor(value)
    if tensor.dtype not in [getattr(paddle, dtype) for dtype in dtypes]:
        raise ValueError(f"{op}: {name} must be {' or '.join(dtypes)}, got {tensor.dtype}")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{op}: {name} must have shape [{expected}], got {list(tensor.shape)}")
    return tensor
