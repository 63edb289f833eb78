"""Models on the CPU, with and without `patch`: python -m benchmarks.on_cpu"""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import paddle
from paddlenlp import transformers

from paddle_kernels import patch, unpatch

from .expert_corrections import corrected_paddle
from .publish import markdown

_ROUNDS, _TRAINED_TOKENS, _PROMPT_TOKENS, _NEW_TOKENS = 15, 128, 16, 16
_COMMON = {"vocab_size": 8192, "hidden_size": 768, "num_hidden_layers": 4}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = _COMMON | {"intermediate_size": 2048, "num_attention_heads": 12}
_GROUPED = _PLAIN | {"num_key_value_heads": 4}
_YARN = {"type": "yarn", "factor": 4, "mscale_all_dim": 1.0}
_DEEPSEEK = {"num_key_value_heads": 12, "q_lora_rank": 384, "rope_scaling": _YARN}
_EIGHT = {"intermediate_size": 1024, "num_experts_per_tok": 2}
_FINE = {"moe_intermediate_size": 256, "num_experts_per_tok": 4}
_ROUTED = {"n_routed_experts": 32, "n_shared_experts": 2, "topk_method": "greedy"}
_MODELS: dict[str, Mapping[str, object]] = {
    "Llama": _GROUPED,
    "Qwen2": _GROUPED,
    "Qwen2Moe": _GROUPED | _FINE | {"num_experts": 32, "shared_expert_intermediate_size": 512},
    "Gemma": _GROUPED | {"head_dim": 64},
    "Mistral": _GROUPED,
    "Mixtral": _GROUPED | _EIGHT | {"num_local_experts": 8},
    "DeepseekV2": {**_PLAIN, **_DEEPSEEK, **_FINE, **_ROUTED},
    "GPT": _PLAIN | {"intermediate_size": 3072},
    "Mamba": _COMMON,
    "Jamba": _GROUPED | _EIGHT | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 8},
}


def _train(model: Any) -> None:
    model.train()
    ids = paddle.arange(3, 3 + _TRAINED_TOKENS)[None]
    model(input_ids=ids, labels=ids + 1, return_dict=False)[0].backward()
    model.clear_gradients()


def _decode(model: Any) -> None:
    model.eval()
    ids = paddle.arange(3, 3 + _PROMPT_TOKENS)[None]
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    model.generate(ids, attention_mask=paddle.ones_like(ids), use_cache=True, **lengths)


def _speedup(model: Any, work: Callable[[Any], None]) -> float:
    def seconds(switch: Callable[[Any], object]) -> float:
        switch(model)
        start = perf_counter()
        work(model)
        return perf_counter() - start

    switches: list[Callable[[Any], object]] = [unpatch, partial(patch, loss=True)]
    # In both orders, which cancels a drift in the machine's speed.
    rounds = ([*map(seconds, switches + switches[::-1])] for _ in range(_ROUNDS))
    return median((first + last) / sum(patched) for first, *patched, last in rounds)


@corrected_paddle()
def main() -> None:
    paddle.set_device("cpu")
    columns: dict[str, list[str]] = {"Model": [*_MODELS], "Training": [], "Decoding": []}
    for name, settings in _MODELS.items():
        config = getattr(transformers, f"{name}Config")(**settings)
        model = getattr(transformers, f"{name}ForCausalLM")(config)
        for key, weight in model.named_parameters():
            if key.endswith(".gate.weight"):  # Some start as ones, which ties all the experts.
                weight.set_value(paddle.randn(weight.shape) * 0.02)
        for title, work in (("Training", _train), ("Decoding", _decode)):
            columns[title].append(f"{_speedup(model, work):.2f}")
            print(f"{name}, {title.lower()}: {columns[title][-1]}x as fast", flush=True)
    print(markdown(columns))


if __name__ == "__main__":
    main()
