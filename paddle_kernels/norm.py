"""LayerNorm and RMSNorm over the last axis, with an optional residual and gate."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._autograd import as_dtype, needs_gradient, restore, save, select_gradients
from ._extensions import require

_fused_ln = require("fused_ln")
_kernels = _fused_ln._native
_DTYPES = (paddle.float32, paddle.float16, paddle.bfloat16)  # In the order of pk_dtype.

# centered, epsilon, weight_offset, group_size, norm_before_gate. A plain tuple costs the least
# host time.
Options = tuple[bool, float, float, int | None, bool]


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
    options = (False, epsilon, weight_offset, group_size, norm_before_gate)
    return _norm(options, residual_in_fp32, x, weight, None, residual, gate)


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
    options = (True, epsilon, weight_offset, group_size, norm_before_gate)
    return _norm(options, residual_in_fp32, x, weight, bias, residual, gate)


@paddle.jit.not_to_static
def _norm(options: Options, sum_in_fp32: bool, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    if not paddle.in_dynamic_mode():
        return _in_graph(options, sum_in_fp32, *inputs)
    try:
        return _eager(options, sum_in_fp32, inputs)
    except (TypeError, AttributeError):  # Checking first would cost every call host time.
        _check_types(options, inputs)
        raise


def _check_types(options: Options, inputs: Sequence[object]) -> None:
    names = ("x", "weight", "bias", "residual", "gate")
    expected = [(n, t, Tensor | None, "a tensor") for n, t in zip(names, inputs, strict=True)]
    expected += [
        ("epsilon", options[1], Real, "a number"),
        ("weight_offset", options[2], Real, "a number"),
        ("group_size", options[3], Integral | None, "an integer"),
    ]
    for name, value, kind, wanted in expected:
        if not isinstance(value, kind):
            op = "layer_norm" if options[0] else "rms_norm"
            raise TypeError(f"{op}: {name} must be {wanted}, got {type(value).__name__}") from None


def _eager(
    options: Options, sum_in_fp32: bool, inputs: Sequence[Tensor]
) -> Tensor | tuple[Tensor, Tensor]:
    if not needs_gradient(inputs):
        y, total, _ = _kernels.norm_forward(options, *inputs, sum_in_fp32, False)
        return y if total is None else (y, total)
    x, weight, bias, residual, gate = inputs
    is_plain = residual is None and gate is None and _has_plain_weights(options, weight, bias)
    # Autograd costs a registered operator less than a PyLayer, but it would copy a view.
    if is_plain and x is not None and x.is_contiguous():
        return _registered(options, x, weight, bias)
    return _Norm.apply(options, sum_in_fp32, *inputs)


def _has_plain_weights(options: Options, weight: Tensor, bias: Tensor) -> bool:
    centered, _, weight_offset, group_size, _ = options
    has_all = weight is not None and centered == (bias is not None)
    return has_all and not weight_offset and group_size is None


def _registered(options: Options, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centered, epsilon = options[:2]
    if centered:
        return _fused_ln.fused_ln(x, weight, bias, epsilon)[0]
    return _fused_ln.fused_rms_norm(x, weight, epsilon)[0]


class _Norm(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, options: Options, sum_in_fp32: bool, *inputs: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, weight, bias, residual, gate = inputs
        y, total, statistics = _kernels.norm_forward(options, *inputs, sum_in_fp32, True)
        ctx.options, ctx.y_dtype = options, y.dtype
        wants_dresidual = residual is not None and not residual.stop_gradient
        ctx.dtypes = (
            _DTYPES.index(x.dtype),
            _DTYPES.index(residual.dtype) if wants_dresidual else -1,
        )
        normalized = x if total is None else total.detach()
        save(ctx, inputs, normalized, weight, bias, gate, statistics, keeps_inputs=False)
        return y if total is None else (y, total)

    @staticmethod
    def backward(
        ctx: PyLayerContext, dy: Tensor | None, dsum: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        saved = restore(ctx)
        dy = paddle.zeros_like(saved[0], ctx.y_dtype) if dy is None else dy
        gradients = _kernels.norm_backward(ctx.options, *saved, dy, dsum, *ctx.dtypes)
        return select_gradients(ctx, gradients)


def _in_graph(
    options: Options,
    sum_in_fp32: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor,
    gate: Tensor,
) -> Tensor | tuple[Tensor, Tensor]:
    """The registered operator, with Paddle's own around it for the options."""
    *_, weight_offset, group_size, norm_before_gate = options
    dtype = x.dtype if weight is None else weight.dtype

    def wide(tensor: Tensor) -> Tensor:
        return tensor.astype("float32")

    if residual is not None:
        total = wide(x) + wide(residual)
        x = total = total if sum_in_fp32 or residual.dtype != x.dtype else total.astype(x.dtype)
    y = x if gate is None or norm_before_gate else wide(x) * F.silu(wide(gate))
    if _has_plain_weights(options, weight, bias):
        y = _registered(options, y, weight, bias)
    else:
        width, leading = x.shape[-1], [0] * (x.ndim - 1)
        ones = paddle.ones([group_size or width]).astype(dtype)
        lines = y.reshape([*leading, -1, group_size or width])
        lines = _registered(options, lines, ones, paddle.zeros_like(ones))
        y = wide(lines).reshape([*leading, width])
        y = y if weight is None else y * (wide(weight) + weight_offset)
        y = y if bias is None else y + wide(bias)
    if gate is not None and norm_before_gate:
        y = wide(y) * F.silu(wide(gate))
    y = as_dtype(y, dtype)
    return y if residual is None else (y, total)
