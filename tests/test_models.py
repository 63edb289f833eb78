"""PaddleNLP's models, unmodified, with and without the kernels."""

from collections import Counter
from importlib import import_module

import causal_conv1d_cuda_pd
import numpy as np
import paddle
import paddlenlp
import pytest
import selective_scan_cuda_pd
from paddlenlp import transformers

import fast_ln
import fused_ln
from tests.support import assert_close

VOCABULARY = 97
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


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each compiled operator."""
    counts = Counter()

    def watch(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: counts.update([name]) or function(*a))

    for module, names in {
        fast_ln: ["fast_ln", "fast_rms_norm"],
        fused_ln: ["fused_rms_norm"],
        causal_conv1d_cuda_pd: ["causal_conv1d_fwd", "causal_conv1d_bwd", "causal_conv1d_update"],
        selective_scan_cuda_pd._native: ["scan_forward", "scan_backward", "state_update"],
    }.items():
        for name in names:
            watch(module, name)
    return counts


def build(name, kernels):
    family, settings, switches, _ = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**settings)
    config.use_fast_layer_norm = False  # Llama reads it, but its config does not define it.
    for switch in switches:
        setattr(config, switch, kernels)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def disable_mamba_kernels(monkeypatch):
    """Mamba has no switch: it uses the kernels whenever they import."""
    modeling = import_module("paddlenlp.transformers.mamba.modeling")
    assert modeling.is_fast_path_available
    monkeypatch.setattr(modeling, "is_fast_path_available", False)


def logits_of(model, ids):
    return model(input_ids=ids, return_dict=True).logits


def train(model, ids):
    model.train()
    optimizer, losses = paddle.optimizer.SGD(0.2, parameters=model.parameters()), []
    for _ in range(5):
        logits = logits_of(model, ids[:, :-1])
        loss = paddle.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


@pytest.mark.parametrize("name", MODELS)
def test_same_losses_and_weights(device, rng, calls, monkeypatch, name):
    if name == "qwen2" and paddlenlp.__version__.startswith("3.0.0b1"):
        pytest.skip("this PaddleNLP's Qwen2 has no fused path")
    paddle.seed(0)
    ours, plain = build(name, True), build(name, False)
    plain.set_state_dict(ours.state_dict())
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 41)))
    losses = train(ours, ids)
    assert set(calls) == set(MODELS[name][3])

    calls.clear()
    disable_mamba_kernels(monkeypatch)
    np.testing.assert_allclose(losses, train(plain, ids), rtol=1e-4, equal_nan=False)
    assert not calls
    assert losses[-1] < losses[0]
    for key, weight in plain.state_dict().items():
        np.testing.assert_allclose(
            ours.state_dict()[key].numpy(), weight.numpy(), atol=1e-4, equal_nan=False, err_msg=key
        )


@paddle.no_grad()
def test_mamba_cached_decoding_equals_a_full_forward(device, rng, calls, monkeypatch):
    model = build("mamba", True)
    model.eval()
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 14)))
    step = model(input_ids=ids[:, :6], use_cache=True, return_dict=True)
    logits = [step.logits]
    for t in range(6, 14):
        step = model(
            input_ids=ids[:, t : t + 1], cache=step.cache, use_cache=True, return_dict=True
        )
        logits.append(step.logits)
    assert calls["causal_conv1d_update"] == calls["state_update"] == 8 * 2
    assert_close(paddle.concat(logits, 1), logits_of(model, ids))
    disable_mamba_kernels(monkeypatch)
    assert_close(paddle.concat(logits, 1), logits_of(model, ids))


@pytest.mark.parametrize("name", ["llama", "gpt", "mamba", "jamba"])
def test_same_generation(device, rng, calls, monkeypatch, name):
    paddle.seed(0)
    ours, plain = build(name, True), build(name, False)
    plain.set_state_dict(ours.state_dict())
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 7)))

    def generate(model):
        model.eval()
        options = {"max_new_tokens": 6, "decode_strategy": "greedy_search", "use_cache": True}
        return model.generate(ids, attention_mask=paddle.ones_like(ids), **options)

    tokens, scores = generate(ours)
    assert calls["state_update" if "amba" in name else MODELS[name][3][0]]
    disable_mamba_kernels(monkeypatch)
    expected_tokens, expected_scores = generate(plain)
    assert tokens.tolist() == expected_tokens.tolist()
    assert_close(scores, expected_scores)
