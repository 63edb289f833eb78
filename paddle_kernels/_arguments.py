"""Names an argument of the wrong type, which pybind11's own message does not."""

from collections.abc import Mapping

import paddle

_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, getattr(paddle.pir, "Value", ()))


def require_tensors(
    op: str, required: Mapping[str, object], optional: Mapping[str, object]
) -> None:
    for name, value in {**required, **optional}.items():
        if not isinstance(value, _TENSOR_TYPES) and (value is not None or name in required):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
