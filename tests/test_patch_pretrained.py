"""A patched model with real weights has the same perplexity and greedy text."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import paddle_kernels as pk

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Water boils at one hundred degrees Celsius at sea level. On a high mountain the pressure of "
    "the air is lower, so water boils at a lower temperature and food takes longer to cook."
)
PROMPTS = ["The capital of France is", "Here is a list of the planets of the solar system:"]


def download(file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(NAME, file)


def load_model():
    import ml_dtypes  # noqa: F401  Gives NumPy the weights' bfloat16.
    from safetensors.numpy import load_file

    published = json.loads(Path(download("config.json")).read_text())
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rope_theta"]
    names += ["num_attention_heads", "num_key_value_heads", "rms_norm_eps", "eos_token_id"]
    model = LlamaForCausalLM(LlamaConfig(**{name: published[name] for name in names}))
    stored = load_file(download("model.safetensors"))
    weights = {
        name.replace("model.", "llama.", 1): values.T if "_proj" in name else values
        for name, values in stored.items()
    }
    weights["lm_head.weight"] = stored["model.embed_tokens.weight"].T
    for name, parameter in model.named_parameters():
        parameter.set_value(np.ascontiguousarray(weights[name], "float32"))
    model.eval()
    return model


def perplexity(model, tokenizer):
    ids = paddle.to_tensor([tokenizer.encode(TEXT).ids])
    return float(model(input_ids=ids[:, :-1], labels=ids[:, 1:])[0].exp())


def greedy_text(model, tokenizer):
    rows = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    ids = np.array([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    mask = paddle.to_tensor((ids > 0).astype("int64"))
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(-1) - 1}
    tokens = model.generate(
        paddle.to_tensor(ids), **inputs, max_new_tokens=24, decode_strategy="greedy_search"
    )[0]
    return tokenizer.decode_batch(tokens.tolist())


def test_same_perplexity_and_greedy_text(cpu):
    from tokenizers import Tokenizer

    model, tokenizer = load_model(), Tokenizer.from_file(download("tokenizer.json"))
    expected, text = perplexity(model, tokenizer), greedy_text(model, tokenizer)
    assert expected < 30 and "Paris" in text[0]
    assert not pk.patch(model, loss=True).left_alone
    assert perplexity(model, tokenizer) == pytest.approx(expected, rel=1e-4)
    assert greedy_text(model, tokenizer) == text
