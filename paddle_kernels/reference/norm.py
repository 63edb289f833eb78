"""LayerNorm and RMSNorm."""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._runtime.amp import as_dtype
from .common import widener


def _norm(
    centered: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    residual: Tensor | None = None,
    residual_in_fp32: bool = False,
    gate: Tensor | None = None,
    norm_before_gate: bool = True,
    group_size: int | None = None,
    weight_offset: float = 0.0,
) -> Any:
    wide, dtype = widener(x), x.dtype if weight is None else weight.dtype
    gates_after = gate is not None and norm_before_gate
    if residual is not None:
        total = wide(x) + wide(residual)
        x = total if residual_in_fp32 or residual.dtype != x.dtype else as_dtype(total, x.dtype)
    y = wide(x) if gate is None or norm_before_gate else wide(x) * F.silu(wide(gate))
    y = y if group_size is None else y.unflatten(-1, [-1, group_size])
    y = y - y.mean(-1, keepdim=True) if centered else y
    y = y * paddle.rsqrt((y * y).mean(-1, keepdim=True) + epsilon)
    y = y if gates_after else wide(as_dtype(y, dtype))
    y = y if group_size is None else y.flatten(-2)
    y = y if weight is None else y * (wide(weight) + weight_offset)
    y = y if bias is None else y + wide(bias)
    y = as_dtype(y * F.silu(wide(gate)) if gates_after else y, dtype)
    return y if residual is None else (y, x)


def rms_norm_ref(
    x: Tensor, weight: Tensor | None = None, epsilon: float = 1e-6, **options: Any
) -> Any:
    return _norm(False, x, weight, None, epsilon, **options)


def layer_norm_ref(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    **options: Any,
) -> Any:
    return _norm(True, x, weight, bias, epsilon, **options)


def plain_norm_ref(
    x: Tensor, scale: Tensor, epsilon: float, flat_statistics: bool, bias: Tensor | None = None
) -> list[Tensor]:
    """The norms of fast_ln and fused_ln: y, the mean if there is a bias, and invvar."""
    values = widener(x)(x).detach()
    values = values.reshape([-1, x.shape[-1]]) if flat_statistics else values
    means = [] if bias is None else [values.mean(-1)]
    deviations = values - means[0].unsqueeze(-1) if means else values
    invvar = paddle.rsqrt((deviations * deviations).mean(-1) + epsilon)
    return [_norm(bias is not None, x, scale, bias, epsilon), *means, invvar]


def rms_norm_gradient_ref(
    x: Tensor, scale: Tensor, invvar: Tensor, dy: Tensor, epsilon: float
) -> list[Tensor]:
    wide = widener(x)
    invvar = wide(invvar).reshape([*x.shape[:-1], 1])
    normalized, scaled = wide(x) * invvar, wide(dy) * wide(scale)
    dx = invvar * (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True))
    dscale = (wide(dy) * normalized).reshape([-1, x.shape[-1]]).sum(0)
    return [as_dtype(dx, x.dtype), as_dtype(dscale, scale.dtype)]
