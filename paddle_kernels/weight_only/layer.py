"""A linear layer whose weight is quantised."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from .fields import FLOATS, checked
from .functions import weight_only_linear
from .weight import TENSORS, QuantizedWeight


class QuantizedLinear(Layer):
    """Its state dict is the weight's, and `bias`. A bias that is a parameter is shared."""

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, activation: str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(
                f"QuantizedLinear: weight must be a QuantizedWeight, got {type(weight).__name__}"
            )
        self.activation = activation
        self._hold(weight)
        if bias is not None:
            values = checked("QuantizedLinear", "bias", bias, [weight.shape[1]], FLOATS)
            if not isinstance(bias, paddle.base.framework.EagerParamBase):
                bias = paddle.base.framework.EagerParamBase.from_tensor(values.clone())
        self.bias = bias

    def _hold(self, weight: QuantizedWeight) -> None:
        self._form, state = (weight.shape, weight.bits, weight.group_size), weight.state_dict()
        for name in ("format", *TENSORS):
            self.register_buffer(name, state[name].detach() if name in state else None)

    @property
    def quantized_weight(self) -> QuantizedWeight:
        return QuantizedWeight(*self._form, self.codes, self.scales, self.zeros, self.order)

    def forward(self, x: Tensor) -> Tensor:
        return weight_only_linear(x, self.quantized_weight, self.bias, self.activation)

    def set_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Checks the weight, which may have other bits or groups than the present one."""
        weight = QuantizedWeight.from_state_dict(state_dict)
        if weight.shape != self._form[0]:
            raise ValueError(
                f"QuantizedLinear: format must give the shape {self._form[0]}, got {weight.shape}"
            )
        self._hold(weight.copied_to(self.codes.place))
        return super().set_state_dict(state_dict, *arguments, **options)

    def _apply(self, change: Callable[..., Tensor], *arguments: Any, **options: Any) -> None:
        """`to(dtype=...)` would cast the codes too."""

        def keeping_integers(tensor: Tensor, device: Any, dtype: Any, *others: Any) -> Tensor:
            is_float = paddle.is_floating_point(tensor)
            return change(tensor, device, dtype if is_float else None, *others)

        super()._apply(keeping_integers, *arguments, **options)

    def extra_repr(self) -> str:
        (inputs, outputs), bits, group_size = self._form
        return f"in_features={inputs}, out_features={outputs}, {bits=}, {group_size=}"
