"""Norm layers, with the parameters and state dicts of Paddle's and PaddleNLP's own."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import ParamAttr, Tensor
from paddle.nn.initializer import Constant

from .norm import layer_norm, rms_norm


class _Norm(paddle.nn.Layer):
    def __init__(
        self,
        width: int,
        epsilon: float,
        weight_attr: ParamAttr | bool | None,
        *,
        residual_in_fp32: bool = False,
        norm_before_gate: bool = True,
        group_size: int | None = None,
        weight_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.width, self.epsilon = width, epsilon
        self.options: dict[str, Any] = {
            "residual_in_fp32": residual_in_fp32,
            "norm_before_gate": norm_before_gate,
            "group_size": group_size,
            "weight_offset": weight_offset,
        }
        self.weight = self._parameter(weight_attr, 1 - weight_offset, is_bias=False)

    def _parameter(self, attr: ParamAttr | bool | None, value: float, is_bias: bool) -> Tensor:
        if attr is False:
            return None
        dtype = paddle.get_default_dtype()
        return self.create_parameter([self.width], attr, dtype, is_bias, Constant(value))

    def extra_repr(self) -> str:
        return f"{self.width}, epsilon={self.epsilon}"


class RMSNorm(_Norm):
    """`options` are the keywords of `rms_norm` that are not tensors."""

    def __init__(
        self,
        hidden_size: int,
        epsilon: float = 1e-6,
        weight_attr: ParamAttr | bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, epsilon, weight_attr, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> Any:
        return rms_norm(x, self.weight, self.epsilon, residual=residual, gate=gate, **self.options)


class LayerNorm(_Norm):
    """Takes the arguments of `paddle.nn.LayerNorm`, and the `options` of `RMSNorm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: ParamAttr | bool | None = None,
        bias_attr: ParamAttr | bool | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        shape = (
            list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
        )
        super().__init__(math.prod(shape), epsilon, weight_attr, **options)
        self.normalized_shape = shape
        self.bias = self._parameter(bias_attr, 0, is_bias=True)

    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> Any:
        parameters = (self.weight, self.bias, self.epsilon)
        return layer_norm_over(
            self.normalized_shape, x, *parameters, residual=residual, gate=gate, **self.options
        )


@paddle.jit.not_to_static
def layer_norm_over(shape: Sequence[int], x: Tensor, *parameters: Any, **options: Any) -> Any:
    """`layer_norm` over the last axes, which must have this shape."""
    axes = len(shape)
    if list(x.shape[-axes:]) != list(shape):
        raise ValueError(f"LayerNorm: x must end in axes {list(shape)}, got shape {list(x.shape)}")
    if axes == 1:
        return layer_norm(x, *parameters, **options)
    tensors = {k: options[k] for k in ("residual", "gate") if options.get(k) is not None}
    flat = {name: tensor.flatten(-axes) for name, tensor in tensors.items()}
    results = layer_norm(x.flatten(-axes), *parameters, **options | flat)
    whole = [0] * (x.ndim - axes) + list(shape)
    return (
        tuple(t.reshape(whole) for t in results) if "residual" in flat else results.reshape(whole)
    )
