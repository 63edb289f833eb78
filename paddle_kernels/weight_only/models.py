"""Quantising a whole model, and loading one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor
from paddle.hapi.progressbar import ProgressBar
from paddle.nn import Layer, Linear

from ..patching.linears import SKIPPED, layer_at, obstacles, summary_of
from ..patching.stock import has_hooks, is_plain_linear, is_plain_lora, layers_of
from .fields import check_format
from .functions import quantize_weight
from .layer import QuantizedLinear
from .weight import QuantizedWeight

_ADAPTER = ("lora_A", "lora_B")


@dataclass
class Quantized:
    """What `quantize` did."""

    layers: list[str] = field(default_factory=list)
    bytes_saved: int = 0
    left_alone: dict[str, str] = field(default_factory=dict)  # Each linear layer's reason.

    def __str__(self) -> str:
        summary = f"{len(self.layers)} layers quantised, {self.bytes_saved / 1e6:.1f} MB saved"
        return summary + summary_of(self.left_alone)


def quantize(
    model: Layer,
    bits: int = 4,
    group_size: int | None = 128,
    skip: Collection[str] = SKIPPED,
    *,
    zero_point: bool = False,
    progress: bool = True,
) -> Quantized:
    """Replaces the model's linear layers by `QuantizedLinear`, in place and one at a time.

    `skip` holds names, such as "down_proj" or "layers.0", of layers to leave with all within them.
    """
    check_format("quantize", bits, group_size)
    result, names = Quantized(), obstacles("quantize", model, skip, is_plain=_is_plain)
    names = {n: r for n, r in names.items() if not isinstance(layer_at(model, n), QuantizedLinear)}
    result.left_alone = {name: reason for name, reason in names.items() if reason}
    result.layers = [name for name, reason in names.items() if not reason]
    bar = ProgressBar(len(result.layers) or None, verbose=int(progress))
    for count, name in enumerate(result.layers, 1):
        linear = layer_at(model, name)
        weight = quantize_weight(linear.weight.detach(), bits, group_size, zero_point)
        result.bytes_saved += _bytes(linear.weight) - sum(map(_bytes, weight.tensors().values()))
        _replace(model, name, weight)
        bar.update(count, [])
    return result


def load_quantized(model: Layer, state_dict: Mapping[str, Any]) -> None:
    """Gives a model the state dict of a quantised one, and the layers that it calls for.

    If anything is missing or does not fit, it raises and the model stays as it was. A state
    dict without LoRA's parameters leaves the model's as they are.
    """
    layers = layers_of("load_quantized", model)
    weights, rest, expected = {}, dict(state_dict), dict(model.state_dict())
    for name, layer in layers.items():
        if not name or not {f"{name}.format", f"{name}.codes"} & rest.keys():
            continue
        weight = weights[name] = QuantizedWeight.from_state_dict(state_dict, f"{name}.")
        if not isinstance(layer, Linear | QuantizedLinear):
            raise ValueError(f"load_quantized: the model's {name} is not a linear layer")
        if not isinstance(layer, QuantizedLinear) and not _is_plain(layer) and not _is_fp8(layer):
            raise ValueError(
                f"load_quantized: the model's {name} has a hook, a forward or a kind of adapter "
                "that a quantised layer would lose"
            )
        own = layer.quantized_weight if isinstance(layer, QuantizedLinear) else layer.weight
        if tuple(own.shape) != weight.shape:
            raise ValueError(
                f"load_quantized: {name}.format must give the shape {tuple(own.shape)}, "
                f"got {weight.shape}"
            )
        for key in layer.state_dict().keys() - {"bias", *_ADAPTER}:
            expected.pop(f"{name}.{key}")
        for key in weight.state_dict():
            rest.pop(f"{name}.{key}")
    if not any(map(_is_adapter, rest)):
        expected = {key: value for key, value in expected.items() if not _is_adapter(key)}
    if key := min(expected.keys() ^ rest.keys(), default=""):
        fault = "is missing" if key in expected else "is not the model's"
        raise ValueError(f"load_quantized: {key} {fault}")
    for key, value in rest.items():
        if list(value.shape) != list(expected[key].shape):
            raise ValueError(
                f"load_quantized: {key} must have shape {list(expected[key].shape)}, "
                f"got {list(value.shape)}"
            )
    del layers
    with paddle.no_grad():
        for key, value in rest.items():
            expected[key].set_value(paddle.to_tensor(value).astype(expected[key].dtype))
    for name, weight in weights.items():
        old = next(iter(layer_at(model, name).state_dict().values()))
        _replace(model, name, weight.copied_to(old.place))


def _is_plain(layer: Layer) -> bool:
    return is_plain_linear(layer) or is_plain_lora(layer)


def _is_fp8(layer: Layer) -> bool:
    """By name, since `fp8` cannot be imported if its extension is not installed."""
    return type(layer).__module__ == "paddle_kernels.fp8.layers" and not has_hooks(layer)


def _is_adapter(key: str) -> bool:
    return key.rpartition(".")[2] in _ADAPTER


def _replace(model: Layer, name: str, weight: QuantizedWeight) -> None:
    path, _, last = name.rpartition(".")
    siblings = layer_at(model, path)._sub_layers
    old = siblings[last]
    if isinstance(old, QuantizedLinear):
        old._hold(weight)
    elif is_plain_lora(old):
        from .lora import QuantizedLoRALinear

        QuantizedLoRALinear.convert(old, weight)
    else:
        siblings[last] = QuantizedLinear(weight, old.bias)
        siblings[last].training = old.training


def _bytes(tensor: Tensor) -> int:
    return int(tensor.size) * tensor.element_size()
