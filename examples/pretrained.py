"""Loads a Llama in Hugging Face's format into PaddleNLP, and measures it."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Gives NumPy the weights' bfloat16.
import numpy as np
import paddle
from huggingface_hub import snapshot_download
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from safetensors import safe_open
from tokenizers import Tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rope_theta"]
_SETTINGS += ["num_attention_heads", "num_key_value_heads", "rms_norm_eps", "eos_token_id"]
_SETTINGS += ["max_position_embeddings"]
_FILES = ["config.json", "tokenizer.json", "model*.safetensors"]


def load(name: str) -> tuple[Any, Tokenizer]:
    """`name` is a folder or a model on the hub. The weights get Paddle's default dtype."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_FILES))
    published = json.loads((folder / "config.json").read_text("utf-8"))
    if published.get("model_type") != "llama" or published.get("rope_scaling"):
        raise ValueError(f"{name} is not a Llama without rope_scaling")
    settings = {key: published[key] for key in _SETTINGS if key in published}
    model = LlamaForCausalLM(LlamaConfig(**settings, dtype=paddle.get_default_dtype()))
    missing = dict(model.named_parameters())

    def fill(key: str, values: Any) -> None:
        parameter = missing.pop(key)
        parameter.set_value(paddle.to_tensor(values.astype("float32", "C")).astype(parameter.dtype))

    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as stored:
            for key in filter(lambda key: key.endswith(".weight"), stored.keys()):
                if (own := key.replace("model.", "llama.", 1)) in missing:
                    values = stored.get_tensor(key)
                    fill(own, values if "embed_tokens" in key else values.T)
                    if "embed_tokens" in key and published.get("tie_word_embeddings"):
                        fill("lm_head.weight", values.T)
    if missing:
        raise ValueError(f"{name} has no weights for {next(iter(missing))}")
    model.eval()
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def perplexity(model: Any, tokens: list[int]) -> float:
    ids = paddle.to_tensor([tokens])
    return float(np.exp(float(model(input_ids=ids[:, :-1], labels=ids[:, 1:])[0])))
