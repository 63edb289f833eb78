"""PaddleNLP's LoRA layer on a quantised weight. Importing this imports PaddleNLP."""

from typing import Any

from paddle import Tensor
from paddlenlp.peft.lora.lora_layers import LoRALinear

from .layer import QuantizedLinear
from .weight import QuantizedWeight


class QuantizedLoRALinear(QuantizedLinear, LoRALinear):
    """Remains a `LoRALinear`, which is how `LoRAModel` finds the layers to train or disable."""

    @classmethod
    def convert(cls, layer: Any, weight: QuantizedWeight) -> None:
        """In place, so that an optimiser keeps the adapter's parameters."""
        del layer.weight
        layer.__class__ = cls
        layer.activation = None
        layer._hold(weight)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        result = super().forward(x)
        if self.disable_lora:
            return result
        return result + self.lora_dropout(x) @ self.lora_A @ self.lora_B * self.scaling

    def merge(self) -> None:
        raise NotImplementedError(
            "an adapter cannot be merged into a quantised weight: load it onto the original model "
            "with LoRAModel.from_pretrained, and merge it there"
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.r}"
