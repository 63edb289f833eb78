"""A tensor of 8-bit floats with its scales, and the kernels that make and multiply such."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._runtime.loading import native
from .._runtime.translation import Opaque
from .prologue import NO_PROLOGUE, Prologue

# The first two as in ops/fp8/fp8.h, the last as in common/api.h.
FORMATS, SCALINGS = ("e4m3", "e5m2"), ("tensor", "row", "block", "block2d")
DTYPES = (paddle.float32, paddle.float16, paddle.bfloat16)
_FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def index_among(op: str, name: str, value: str, options: tuple[str, ...]) -> int:
    if value not in options:
        raise ValueError(f"{op}: {name} must be one of {', '.join(options)}, got {value!r}")
    return options.index(value)


def float_dtype(op: str, name: str, dtype: Any) -> paddle.dtype:
    known = getattr(paddle, dtype, None) if isinstance(dtype, str) else dtype
    if known not in DTYPES:
        raise ValueError(f"{op}: {name} must be float32, float16 or bfloat16, got {dtype}")
    return known


@dataclass(frozen=True, eq=False)
class Quantized(Opaque):
    """Each element is its byte's value times its block's inverse scale. Leading axes are rows."""

    data: Tensor  # uint8
    inverse_scales: Tensor  # float32, (blocks down, blocks across)
    format: str = "e4m3"
    scaling: str = "tensor"
    dtype: paddle.dtype = paddle.float32  # That of the original.
    transposed: "Quantized | None" = None  # A cast of the original's transposition.

    @property
    def shape(self) -> list[int]:
        return self.data.shape

    @property
    def T(self) -> "Quantized":
        """The transposed cast, or a view if the blocks are the same in both directions."""
        if self.transposed is not None:
            return replace(self.transposed, transposed=replace(self, transposed=None))
        if self.scaling in ("row", "block") or self.data.ndim != 2:
            raise ValueError(
                f"fp8.Quantized: with {self.data.ndim} axes and scaling by {self.scaling}, the "
                "transposition must be made by fp8.quantize(..., transpose=True)"
            )
        return replace(self, data=self.data.T, inverse_scales=self.inverse_scales.T)

    def kernel_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        format = index_among("fp8.Quantized", "format", self.format, FORMATS)
        scaling = index_among("fp8.Quantized", "scaling", self.scaling, SCALINGS)
        return self.data, self.inverse_scales, format, scaling

    def dequantize(self, dtype: paddle.dtype | str | None = None) -> Tensor:
        wanted = float_dtype("fp8.dequantize", "dtype", self.dtype if dtype is None else dtype)
        return native("fp8").dequantize(*self.kernel_arguments(), DTYPES.index(wanted))

    def as_float8(self) -> Tensor:
        """`data` as one of Paddle 3's float8 types, without a copy."""
        return self.data.view(_float8(self.format))

    @classmethod
    def from_float8(
        cls, tensor: Tensor, inverse_scales: Tensor, scaling: str = "tensor"
    ) -> "Quantized":
        """Shares the memory of a tensor of one of Paddle 3's float8 types."""
        format = next((name for name in FORMATS if tensor.dtype == _float8(name)), None)
        if format is None:
            raise ValueError(
                f"fp8.from_float8: tensor must be of a float8 type, got {tensor.dtype}"
            )
        return cls(tensor.view(paddle.uint8), inverse_scales, format, scaling)


def _float8(format: str) -> paddle.dtype:
    if not hasattr(paddle, _FLOAT8[format]):
        raise NotImplementedError(f"Paddle {paddle.__version__} has no float8 types")
    return getattr(paddle, _FLOAT8[format])


class Form(NamedTuple):
    format: str
    scaling: str

    def around(self, data: Tensor | None, scales: Tensor | None) -> Any:
        return None if data is None else Quantized(data, scales, *self)


class Casts(NamedTuple):
    plain: Any  # Each of these two is a Quantized, if it was asked for.
    transposed: Any
    sums: Tensor | None
    statistics: tuple[Tensor | None, ...]  # A norm's mean and invvar.


def cast(
    x: Tensor,
    form: Form,
    keeps_rows: bool,
    transposes: bool,
    *,
    shows_infinities: bool = True,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    sums_like: Tensor | None = None,
    prologue: Prologue = NO_PROLOGUE,
) -> Casts:
    codes = FORMATS.index(form.format), SCALINGS.index(form.scaling)
    options = keeps_rows, transposes, shows_infinities, scale, amax, sums_like
    *tensors, sums, mean, invvar = native("fp8").cast(x, *codes, *options, *prologue)
    return Casts(form.around(*tensors[:2]), form.around(*tensors[2:]), sums, (mean, invvar))


def times_transposed(
    a: Quantized,
    b: Quantized,
    dtype: paddle.dtype,
    bias: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    """a @ b.T + bias. With `sums`, an earlier result, it is added to those in place."""
    factors = *a.kernel_arguments(), *b.kernel_arguments()
    return native("fp8").matmul(*factors, DTYPES.index(dtype), bias, sums)
