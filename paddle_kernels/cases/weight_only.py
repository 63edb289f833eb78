"""The product with a quantised weight."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._runtime import tiles
from .._runtime.arguments import public
from ..reference.weight_only import weight_only_linear_ref
from .case import Arguments, Case, Choices, exported


class _Form(NamedTuple):
    """Decides a weight's values too, so that the problems that share a graph share them."""

    shape: tuple[int, int]
    bits: int
    group_size: int | None
    has_zeros: bool
    has_order: bool
    dtype: str


def _arguments(choose: Choices) -> Arguments:
    batch, inputs, length = choose.shape
    shape = inputs, choose.among(inputs, 5, 2 * inputs + 7, 48)
    sizes = choose.among(4, 8), choose.among(32, None, 64, 128)
    extras = choose.among(True, False), choose.among(True, False, False)
    leading = choose.among((batch, length), (length,), (batch,), (), (batch, 2, length % 5 + 1))
    return {
        "x": choose.activation(*leading, inputs),
        "bias": choose.parameter(choose.rng.standard_normal(shape[1]), optional=True),
        "activation": choose.among("silu", None, "relu", "gelu"),
        "form": _Form(shape, *sizes, *extras, choose.dtype),
    }


def _weight(form: _Form, tensor: Callable[[Any], Tensor]) -> Any:
    (inputs, outputs), bits, group_size, has_zeros, has_order, dtype = form
    rng = np.random.default_rng([inputs, outputs, bits])
    groups = (-(-inputs // group_size) if group_size else 1, outputs)
    codes = tensor(tiles.pack(rng.integers(2**bits, size=form.shape), bits))
    scales = rng.integers(16, 32, groups) / 2 ** (bits + 6)  # Every dtype holds 5 bits.
    zeros = tensor(rng.integers(2**bits, size=groups, dtype=np.int32)).astype("uint8")
    order = tensor(rng.permutation(inputs).astype(np.int32))
    return exported("QuantizedWeight")(
        *form[:3],
        codes,
        tensor(scales.astype(np.float32)).astype(dtype),
        zeros if has_zeros else None,
        order if has_order else None,
    )


@lru_cache(4)
def _eager_weight(form: _Form, gpu: int | None) -> Any:
    """Kept, since a CUDA graph could not capture its copy from the host."""
    place = paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)
    return _weight(form, partial(paddle.to_tensor, place=place))


def _with_weight_beside_x(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @public
    def weight_only_linear(x: Tensor, form: Any, bias: Tensor | None, activation: Any) -> Tensor:
        if not paddle.in_dynamic_mode():
            return function(x, _weight(form, paddle.assign), bias, activation)
        gpu = x.place.gpu_device_id() if x.place.is_gpu_place() else None
        return function(x, _eager_weight(form, gpu), bias, activation)

    return weight_only_linear


CASES = [
    Case(
        "weight_only_linear",
        ["weight_only"],
        _with_weight_beside_x(exported("weight_only_linear")),
        _with_weight_beside_x(weight_only_linear_ref),
        _arguments,
        roundings=3,
    )
]
