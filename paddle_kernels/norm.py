"""LayerNorm and RMSNorm over the last axis, with an optional residual and gate."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from ._runtime.amp import as_dtype
from ._runtime.arguments import public
from ._runtime.autograd import Tensors
from ._runtime.graph import all_distributed
from ._runtime.loading import require
from ._runtime.operator import Forward, KernelOperator, Operator

_kernels = require("fused_ln")._native
_plain_layer_norm = KernelOperator("fused_ln", "fused_ln")
_plain_rms_norm = KernelOperator("fused_ln", "fused_rms_norm")


@public
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    residual: Tensor | None = None,
    residual_in_fp32: bool = False,
    gate: Tensor | None = None,
    norm_before_gate: bool = True,
    group_size: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    """(weight + weight_offset) * x / sqrt(mean(x^2) + epsilon), in weight's dtype, or else x's.

    With `residual` it normalises x + residual, and returns that sum too. `gate` multiplies by
    silu(gate), after the norm or before it. `group_size` normalises each run of so many alone.
    """
    y, total = _norm(
        x, weight, None, residual, gate,
        False, epsilon, weight_offset, group_size, norm_before_gate, residual_in_fp32,
    )  # fmt: skip
    return y if residual is None else (y, total)


@public
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    residual: Tensor | None = None,
    residual_in_fp32: bool = False,
    gate: Tensor | None = None,
    norm_before_gate: bool = True,
    group_size: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    """weight * (x - mean) / sqrt(variance + epsilon) + bias, with the options of `rms_norm`."""
    y, total = _norm(
        x, weight, bias, residual, gate,
        True, epsilon, weight_offset, group_size, norm_before_gate, residual_in_fp32,
    )  # fmt: skip
    return y if residual is None else (y, total)


@public
def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`rms_norm` with mamba-ssm's arguments, a bias, and a result in x's dtype."""
    dtype = x.dtype if weight.dtype == x.dtype else paddle.float32
    y, _ = _norm(
        x, as_dtype(weight, dtype), as_dtype(bias, dtype), None, z,
        False, eps, 0.0, group_size, norm_before_gate, False,
    )  # fmt: skip
    return as_dtype(y, x.dtype)


class _Norm(Operator):
    """Takes the arguments of `_from_plain_norm`, and returns y and the sum."""

    input_count = 5
    takes_distributed = True

    def forward(self, *arguments: Any) -> Tensors:
        return _kernels.norm_forward(*arguments, False)[:2]

    def forward_for_backward(self, *arguments: Any) -> Forward:
        x, weight, bias, residual, gate, *options, _ = arguments
        y, total, mean, invvar = _kernels.norm_forward(*arguments, True)
        wanted = residual if residual is not None and not residual.stop_gradient else None
        options += [_kernels.dtype_of(x), _kernels.dtype_of(wanted)]
        saved = (x if total is None else total, weight, bias, gate, mean, invvar)
        return Forward((y, total), saved, partial(self._backward, options), (False, True))

    @staticmethod
    def _backward(options: Sequence[object], saved: Tensors, gradients: Tensors) -> Tensors:
        return _kernels.norm_backward(*saved, *gradients, *options)

    def in_graph(self, *arguments: Any) -> Tensors:
        return _from_plain_norm(*arguments)


_norm = _Norm()


def _from_plain_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    centered: bool,
    epsilon: float,
    weight_offset: float,
    group_size: int | None,
    norm_before_gate: bool,
    residual_in_fp32: bool,
) -> Tensors:
    """The registered operator, with Paddle's own around it for the options."""
    dtype, total = x.dtype if weight is None else weight.dtype, None

    def wide(tensor: Tensor) -> Tensor:
        return as_dtype(tensor, paddle.float32)

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if centered:
            return _plain_layer_norm.in_graph(x, weight, bias, epsilon)[0]
        return _plain_rms_norm.in_graph(x, weight, epsilon)[0]

    if paddle.in_dynamic_mode():
        x, weight, bias, residual, gate = all_distributed(x, weight, bias, residual, gate)
    if residual is not None:
        total = wide(x) + wide(residual)
        is_wide = residual_in_fp32 or residual.dtype != x.dtype
        x = total = total if is_wide else as_dtype(total, x.dtype)
    y = x if gate is None or norm_before_gate else wide(x) * F.silu(wide(gate))
    has_all_weights = weight is not None and centered == (bias is not None)
    if has_all_weights and not weight_offset and group_size is None:
        y = plain(y, weight, bias)
    else:
        width, leading = x.shape[-1], [0] * (x.ndim - 1)
        ones = paddle.ones([group_size or width]).astype(dtype)
        lines = y.reshape([*leading, -1, group_size or width])
        y = wide(plain(lines, ones, paddle.zeros_like(ones))).reshape([*leading, width])
        y = y if weight is None else y * (wide(weight) + weight_offset)
        y = y if bias is None else y + wide(bias)
    if gate is not None and norm_before_gate:
        y = wide(y) * F.silu(wide(gate))
    return as_dtype(y, dtype), total
