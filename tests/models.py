"""Tiny PaddleNLP models, and a few steps of training."""

import paddle
from paddlenlp import transformers

from tests.model_checks import VOCABULARY

COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
TRANSFORMER = COMMON | {"intermediate_size": 48, "num_attention_heads": 4}
GROUPED = TRANSFORMER | {"num_key_value_heads": 2}
GPT = TRANSFORMER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
JAMBA = GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
FUSED = ["use_fused_rms_norm"]
MIXER = ["causal_conv1d_fwd", "causal_conv1d_bwd", "scan_forward", "scan_backward"]

# name: (model, settings, the switches that enable the kernels, the operators that must then run)
MODELS = {
    "llama": ("Llama", GROUPED, FUSED, ["fused_rms_norm"]),
    "llama-fast": ("Llama", GROUPED, [*FUSED, "use_fast_layer_norm"], ["fast_rms_norm"]),
    "qwen2": ("Qwen2", GROUPED, FUSED, ["fused_rms_norm"]),
    "gemma": ("Gemma", GROUPED | {"head_dim": 8}, FUSED, ["fused_rms_norm"]),
    "gpt": ("GPT", GPT, ["use_fast_layer_norm"], ["fast_ln"]),
    "mamba": ("Mamba", COMMON | {"use_bias": True}, [], MIXER),
    "jamba": ("Jamba", JAMBA, ["use_mamba_kernels"], MIXER),
}


def build(name, kernels=False, **changes):
    family, settings, switches, _ = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**settings | changes)
    config.use_fast_layer_norm = False  # Llama reads it, but its config does not define it.
    for switch in switches:
        setattr(config, switch, kernels)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def logits_of(model, ids, **inputs):
    """DeepSeek-V2 fails with `return_dict`."""
    outputs = model(input_ids=ids, return_dict=False, **inputs)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def train(model, ids, steps=5, rate=0.2):
    model.train()
    optimizer, losses = paddle.optimizer.SGD(rate, parameters=model.parameters()), []
    for _ in range(steps):
        logits = logits_of(model, ids[:, :-1])
        loss = paddle.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def generate(model, ids):
    model.eval()
    options = {"max_new_tokens": 6, "decode_strategy": "greedy_search", "use_cache": True}
    return model.generate(ids, attention_mask=paddle.ones_like(ids), **options)
