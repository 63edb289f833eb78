"""Tells a library's own code, whose formula we know, from code that a user has put in its place."""

import re
from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer, LayerNorm, Linear

from .._runtime.amp import amp_dtype

STATE = "_paddle_kernels"  # The attribute that holds a patched layer's `Switched`.

_LIBRARIES = ("paddle.", "paddlenlp.", "paddleformers.")
_FORMERS = r"paddleformers\.(transformers\.llama\.modeling|nn\.(norm|mlp|lm_head|criterion\.\w+))"
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)


def layers_of(op: str, model: Layer) -> dict[str, Layer]:
    if not isinstance(model, Layer):
        raise TypeError(f"{op}: model must be a paddle.nn.Layer, got {type(model).__name__}")
    return dict(model.named_sublayers(include_self=True))


def _module_of(function: Any) -> str:
    """Goes by its globals, since `functools.wraps` copies a function's module and name."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_stock(function: Any) -> bool:
    return _module_of(function).startswith(_LIBRARIES)


def owner_of(layer: Layer) -> Any:
    """The class whose `forward` does the layer's work. A pipeline's only unpacks the arguments."""
    return _owner_of_class(layer.__class__)


@cache
def _owner_of_class(layer_class: type) -> type:
    for base in layer_class.__mro__:
        if "forward" in vars(base) and not (
            base.__module__.endswith(".modeling_pp") and base.__base__ is not Layer
        ):
            return base
    return Layer


@cache
def kind_of_class(layer_class: type) -> str:
    """Its family and name, such as "llama.LlamaAttention". Empty outside the known libraries."""
    if layer_class is LayerNorm:
        return "LayerNorm"
    if re.fullmatch(_FORMERS, layer_class.__module__):
        return f"formers.{layer_class.__name__}"
    match = re.fullmatch(r"paddlenlp\.transformers\.(\w+)\.modeling", layer_class.__module__)
    return f"{match[1]}.{layer_class.__name__}" if match else ""


def kind_of(layer: Layer) -> str:
    return kind_of_class(_owner_of_class(layer.__class__))


def has_own_forward(layer: Layer) -> bool:
    return "forward" in vars(layer) or not is_stock(type(layer).forward)


def has_hooks(layer: Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def is_unobserved(layer: Any) -> bool:
    """No code of the user's would see its arguments or results, so a caller may bypass it."""
    if not isinstance(layer, Layer) or has_hooks(layer):
        return False
    state = vars(layer).get(STATE)
    return not has_own_forward(layer) and not (state and state.rule)


def is_plain_linear(layer: Any) -> bool:
    return is_unobserved(layer) and owner_of(layer) is Linear


def is_plain_fp8_linear(layer: Any) -> bool:
    is_ours = isinstance(layer, Linear) and _module_of(layer.forward) == "paddle_kernels.fp8.layers"
    return is_ours and "forward" not in vars(layer) and not has_hooks(layer)


def is_plain_lora(layer: Any) -> bool:
    """PaddleNLP's layer where it gives x @ weight + bias + dropout(x) @ A @ B * scaling."""
    name = f"{type(layer).__module__}.{type(layer).__name__}"
    if name != "paddlenlp.peft.lora.lora_layers.LoRALinear" or not is_unobserved(layer):
        return False
    will_change_weight = layer.pissa and not layer.apply_pissa
    options = (vars(layer).get(option) for option in ("merged", "use_mora", "lora_use_mixer"))
    return not will_change_weight and not any(options)


def switches_of(layer: Layer) -> tuple[str, ...]:
    state = vars(layer).get(STATE)
    return state.switches if state else ()


def is_servable(x: Any) -> bool:
    """A tensor that all our operators take."""
    return isinstance(x, Tensor) and x.dtype in _FLOATS and not x.is_dist()


def suits_products(x: Any) -> bool:
    """On a GPU, the kernels with matrix products need half precision and sm_80."""
    if not is_servable(x) or not x.place.is_gpu_place():
        return is_servable(x)
    is_half = (amp_dtype() or x.dtype) != paddle.float32
    return is_half and _is_ampere_or_later(x.place.gpu_device_id())


@cache
def _is_ampere_or_later(device: int) -> bool:
    return paddle.device.cuda.get_device_capability(device)[0] >= 8


def replaced_among(layer: Layer, *names: str) -> str | None:
    """Says which of these functions, of the layer or of its module, is not the library's."""
    module = owner_of(layer).forward.__globals__
    for name in names:
        function = vars(layer).get(name) or getattr(type(layer), name, None) or module.get(name)
        if function is not None and not is_stock(function):
            return f"its {name} has been replaced"
    return None
