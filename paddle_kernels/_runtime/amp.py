"""Dtypes, and Paddle's automatic mixed precision."""

import paddle
from paddle import Tensor
from paddle.base.framework import _dygraph_tracer

_OFF = paddle.base.core.AmpLevel.O0


def amp_dtype() -> paddle.dtype | None:
    tracer = _dygraph_tracer()
    if tracer is None or tracer._amp_level == _OFF:
        return None
    return getattr(paddle, tracer._amp_dtype)


def matmul_dtype(x: Tensor, wanted: paddle.dtype) -> paddle.dtype:
    """Paddle's CPU matmul has no half precision."""
    if paddle.in_dynamic_mode():
        is_on_gpu = x.place.is_gpu_place()
    else:
        is_on_gpu = paddle.get_device().startswith("gpu")
    is_half = wanted in (paddle.float16, paddle.bfloat16)
    return paddle.float32 if is_half and not is_on_gpu else wanted


class WithoutAmp:
    """`auto_cast(enable=False)`, at a fraction of its host time."""

    def __enter__(self) -> None:
        self._tracer = _dygraph_tracer()
        if self._tracer is not None:
            self._level, self._tracer._amp_level = self._tracer._amp_level, _OFF

    def __exit__(self, *_: object) -> None:
        if self._tracer is not None:
            self._tracer._amp_level = self._level


def as_dtype(tensor: Tensor | None, dtype: paddle.dtype) -> Tensor:
    """Unlike `astype`, never copies a tensor that already has the dtype.

    A complex tensor stays as it is, to be refused by name instead of losing its imaginary part.
    """
    if tensor is None or tensor.dtype == dtype or paddle.is_complex(tensor):
        return tensor
    return tensor.astype(dtype)
