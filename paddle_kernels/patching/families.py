"""The layers that can be patched, each named by its family and class (`stock.kind_of`)."""

from typing import NamedTuple

TESTED_VERSIONS = {"paddlenlp": ("3.0.0b1", "3.0.0b4"), "paddleformers": ("1.2.0",)}

# These share Llama's structure, under their own prefixes.
_DECODERS = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "gemma": "Gemma",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "deepseek_v2": "DeepseekV2",
}


def _in_decoders(suffix: str) -> list[str]:
    return [f"{family}.{prefix}{suffix}" for family, prefix in _DECODERS.items()]


class Norm(NamedTuple):
    centered: bool = False
    weight_offset: float = 0.0


NORMS = dict.fromkeys(_in_decoders("RMSNorm"), Norm()) | {
    "LayerNorm": Norm(centered=True),
    "gpt.GPTLayerNorm": Norm(centered=True),
    "gemma.GemmaRMSNorm": Norm(weight_offset=1.0),
    "mamba.MambaRMSNorm": Norm(),
    "jamba.JambaRMSNorm": Norm(),
    "formers.RMSNorm": Norm(),
}

# Blocks that only normalise their input and add to it, with the norms that they use.
BLOCK_NORMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        [*_in_decoders("DecoderLayer"), "formers.LlamaDecoderLayer"],
        ("input_layernorm", "post_attention_layernorm"),
    ),
    "gpt.GPTDecoderLayer": ("norm1", "norm2"),
    "mamba.MambaBlock": ("norm",),
    "jamba.JambaAttentionDecoderLayer": ("input_layernorm", "pre_ff_layernorm"),
    "jamba.JambaMambaDecoderLayer": ("input_layernorm", "pre_ff_layernorm"),
}

ROTATING = {*_in_decoders("Attention"), "formers.LLamaAttention"}
JAMBA_ATTENTIONS = {"jamba.JambaAttention", "jamba.JambaFlashAttention2"}
ATTENTIONS = {*ROTATING, *JAMBA_ATTENTIONS, "gpt.MultiHeadAttention"}
MLPS = {*_in_decoders("MLP"), "jamba.JambaMLP", "formers.MLP"}
MOE_BLOCKS = {
    "mixtral.MixtralSparseMoeBlock",
    "jamba.JambaSparseMoeBlock",
    "qwen2_moe.Qwen2MoeSparseMoEBlock",
    "deepseek_v2.DeepseekV2MoE",
}
MOE_GATES = {"qwen2_moe.Qwen2MoeGate", "deepseek_v2.MoEGate"}
MIXERS = {"mamba.MambaMixer", "jamba.JambaMambaMixer"}

_MODELS = {*_in_decoders("Model"), "jamba.JambaModel", "formers.LlamaModel"}
# These pass each block of their `layers` the output of the one before.
STACKS = {*_MODELS, "gpt.TransformerDecoder", "mamba.MambaModel"}
# These turn the caller's mask into a dense one.
MASK_BUILDERS = {*_MODELS, "gpt.GPTModel"}

LANGUAGE_MODELS = {
    *_in_decoders("ForCausalLM"),
    "gpt.GPTForCausalLM",
    "jamba.JambaForCausalLM",
    "mamba.MambaForCausalLM",
    "formers.LlamaForCausalLM",
}


def family_of(kind: str) -> str | None:
    if kind in ("LayerNorm", "formers.RMSNorm") or not (kind in NORMS or kind in BLOCK_NORMS):
        return None
    return kind.partition(".")[0].replace("formers", "llama")
