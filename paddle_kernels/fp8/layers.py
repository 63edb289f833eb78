"""Layers whose products are in FP8. Weights are (inputs, outputs), as in Paddle's own."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle
from paddle import ParamAttr, Tensor
from paddle.nn import Layer, functional
from paddle.nn.initializer import Constant

from .._runtime.autograd import Tensors
from .._runtime.translation import untranslated
from .operator import planned_linears
from .prologue import NO_PROLOGUE, Prologue
from .quantized import index_among
from .state import Product

HISTORY_LENGTH = 1024
Attribute: TypeAlias = ParamAttr | bool | None


class Linear(paddle.nn.Linear):
    """With `group`, delayed scaling takes the greatest amax of those ranks."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        name: str | None = None,
        *,
        recipe: str = "current",
        history_length: int = HISTORY_LENGTH,
        group: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, weight_attr, bias_attr, name)
        self.fp8 = Product(recipe, history_length, group, self.weight.place)

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return self.fp8.linear(input, self.weight, self.bias, is_first_microbatch)

    @staticmethod
    @untranslated
    def _of_shared_input(x: Tensor, layers: Sequence["Linear"]) -> Tensors:
        """For `patch`: what each of two or three layers gives for an x that needs a gradient."""
        plans = [plan for layer in layers if (plan := layer.fp8.plan(layer.weight))]
        if not plans:
            return [functional.linear(x, layer.weight, layer.bias) for layer in layers]
        return planned_linears(x, layers, plans)


class _AfterNorm(Layer):
    def __init__(self, width: int, eps: float, normalization: str, zero_centered: bool) -> None:
        super().__init__()
        is_rms = index_among("fp8", "normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.eps, self.weight_offset = eps, float(zero_centered)
        ones = Constant(1 - self.weight_offset)
        self.ln_weight = self._parameter([width], ParamAttr(initializer=ones))
        self.ln_bias = self._parameter([width], False if is_rms else None, is_bias=True)

    def _parameter(self, shape: list[int], attribute: Attribute, is_bias: bool = False) -> Tensor:
        return self.create_parameter(shape, attribute, paddle.get_default_dtype(), is_bias)

    def _input(self, x: Tensor) -> tuple[Tensor, Prologue]:
        """The first product's. A norm whose result is returned cannot be left to the cast."""
        norm = Prologue(self.ln_weight, self.ln_bias, self.eps, self.weight_offset)
        return (norm.applied(x), NO_PROLOGUE) if self.return_layernorm_output else (x, norm)


class LayerNormLinear(_AfterNorm):
    """A norm and a `Linear`, whose keywords it takes."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        normalization: str = "LayerNorm",
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        *,
        recipe: str = "current",
        history_length: int = HISTORY_LENGTH,
        group: Any = None,
    ) -> None:
        super().__init__(in_features, eps, normalization, zero_centered_gamma)
        self.return_layernorm_output = return_layernorm_output
        self.weight = self._parameter([in_features, out_features], weight_attr)
        self.bias = self._parameter([out_features], bias_attr, is_bias=True)
        self.fp8 = Product(recipe, history_length, group, self.weight.place)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        x, norm = self._input(x)
        y = self.fp8.linear(x, self.weight, self.bias, is_first_microbatch, norm)
        return (y, x) if self.return_layernorm_output else y


class LayerNormMLP(_AfterNorm):
    """A norm, a `Linear`, the activation and another. For "swiglu", gate precedes up."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        weight_attr: Attribute = None,
        bias_attr: Attribute = None,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        *,
        recipe: str = "current",
        history_length: int = HISTORY_LENGTH,
        group: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, normalization, zero_centered_gamma)
        halves = 1 + index_among("fp8.LayerNormMLP", "activation", activation, ("gelu", "swiglu"))
        self.activation, self.return_layernorm_output = activation, return_layernorm_output
        self.fc1_weight = self._parameter([hidden_size, halves * ffn_hidden_size], weight_attr)
        self.fc1_bias = self._parameter([halves * ffn_hidden_size], bias_attr, is_bias=True)
        self.fc2_weight = self._parameter([ffn_hidden_size, hidden_size], weight_attr)
        self.fc2_bias = self._parameter([hidden_size], bias_attr, is_bias=True)
        self.fc1_fp8 = Product(recipe, history_length, group, self.ln_weight.place)
        self.fc2_fp8 = Product(recipe, history_length, group, self.ln_weight.place)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        x, norm = self._input(x)
        sums = self.fc1_fp8.linear(x, self.fc1_weight, self.fc1_bias, is_first_microbatch, norm)
        gate = Prologue(is_gated=self.activation == "swiglu")
        hidden = sums if gate.is_gated else functional.gelu(sums)
        y = self.fc2_fp8.linear(hidden, self.fc2_weight, self.fc2_bias, is_first_microbatch, gate)
        return (y, x) if self.return_layernorm_output else y
