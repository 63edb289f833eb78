"""The layers that can be patched, each named by its model family and class."""

import re
from functools import cache
from typing import NamedTuple

from paddle.nn import Layer, LayerNorm


class Norm(NamedTuple):
    centered: bool = False
    weight_offset: float = 0.0


NORMS = {
    "LayerNorm": Norm(centered=True),
    "gpt.GPTLayerNorm": Norm(centered=True),
    "llama.LlamaRMSNorm": Norm(),
    "qwen2.Qwen2RMSNorm": Norm(),
    "gemma.GemmaRMSNorm": Norm(weight_offset=1.0),
    "mamba.MambaRMSNorm": Norm(),
    "jamba.JambaRMSNorm": Norm(),
}
ATTENTIONS = ("llama.LlamaAttention", "qwen2.Qwen2Attention", "gemma.GemmaAttention")

# Blocks that only normalise their input and add to it, with the norms that they use.
BLOCK_NORMS = {
    "llama.LlamaDecoderLayer": ("input_layernorm", "post_attention_layernorm"),
    "qwen2.Qwen2DecoderLayer": ("input_layernorm", "post_attention_layernorm"),
    "gemma.GemmaDecoderLayer": ("input_layernorm", "post_attention_layernorm"),
    "gpt.GPTDecoderLayer": ("norm1", "norm2"),
    "mamba.MambaBlock": ("norm",),
    "jamba.JambaAttentionDecoderLayer": ("input_layernorm", "pre_ff_layernorm"),
    "jamba.JambaMambaDecoderLayer": ("input_layernorm", "pre_ff_layernorm"),
}

# These pass each block of their `layers` the output of the one before.
STACKS = (
    "llama.LlamaModel",
    "qwen2.Qwen2Model",
    "gemma.GemmaModel",
    "gpt.TransformerDecoder",
    "mamba.MambaModel",
    "jamba.JambaModel",
)


def kind_of(layer: Layer) -> str | None:
    """Names the class whose `forward` the layer runs; a subclass with its own is not ours."""
    layer_class: type = type(layer)
    return _kind_of_class(layer_class)


def given_forward(layer: Layer) -> object:
    """The function that has replaced the class's `forward` in this layer, if any."""
    method = vars(layer).get("forward")
    return getattr(method, "__func__", method)


def family_of(layer: Layer) -> str | None:
    kind = kind_of(layer) or ""
    return kind.partition(".")[0] if "." in kind and kind in {*NORMS, *BLOCK_NORMS} else None


@cache
def _kind_of_class(layer_class: type) -> str | None:
    owner = next(base for base in layer_class.__mro__ if "forward" in vars(base))
    if owner is LayerNorm:
        return "LayerNorm"
    match = re.fullmatch(r"paddlenlp\.transformers\.(\w+)\.modeling", owner.__module__)
    return f"{match[1]}.{owner.__name__}" if match else None
