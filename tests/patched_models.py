"""A tiny model of each family that `patch` knows, beside a twin that runs PaddleNLP's own code."""

import paddle
import pytest
from paddlenlp import transformers

from tests.model_checks import assert_same_passes
from tests.models import COMMON, GPT, GROUPED, JAMBA, TRANSFORMER, logits_of

YARN = {"type": "yarn", "factor": 4, "mscale_all_dim": 0.7, "original_max_position_embeddings": 16}
DEEPSEEK = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
DEEPSEEK |= {"v_head_dim": 8, "n_routed_experts": None, "rope_scaling": YARN}
FAMILIES = {
    "llama": ("Llama", GROUPED),
    "qwen2": ("Qwen2", GROUPED),
    "qwen2_moe": ("Qwen2Moe", GROUPED | {"num_experts": 0, "moe_intermediate_size": 48}),
    "gemma": ("Gemma", GROUPED | {"head_dim": 8}),
    "mistral": ("Mistral", GROUPED),
    "mixtral": ("Mixtral", GROUPED | {"num_local_experts": 2}),
    "deepseek_v2": ("DeepseekV2", TRANSFORMER | DEEPSEEK | {"num_key_value_heads": 4}),
    "gpt": ("GPT", GPT),
    "mamba": ("Mamba", COMMON | {"use_bias": True}),
    "jamba": ("Jamba", JAMBA),
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "jamba": {"num_experts": 4, "expert_layer_period": 1, "expert_layer_offset": 0},
    "qwen2_moe": ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 40},
    "deepseek_v2": ROUTED
    | {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 0}
    | {"topk_method": "greedy", "routed_scaling_factor": 1.5, "aux_loss_alpha": 2.0},
}
FAMILIES = {n: f for n, f in FAMILIES.items() if hasattr(transformers, f"{f[0]}Config")}
ATTENDING = [name for name in FAMILIES if name != "mamba"]
ROTATING = [name for name in ATTENDING if name not in ("gpt", "jamba")]
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
# The test is given Paddle's corrections for them (conftest.py).
WITH_EXPERTS = [f"{family}+experts" for family in EXPERTS if family in FAMILIES]
EACH_WITH_EXPERTS = pytest.mark.parametrize("family", WITH_EXPERTS)
EACH_MODEL = pytest.mark.parametrize("family", [*FAMILIES, *WITH_EXPERTS])
EACH_ATTENDING = pytest.mark.parametrize("family", ATTENDING)
NEEDS_PADDLE_3 = pytest.mark.skipif(
    paddle.__version__ < "3", reason="fails on Paddle 2.6 unpatched"
)


class EveryExpert(paddle.nn.Layer):
    """In place of Mixtral's expert block, for the tests of the layers around it."""

    def __init__(self, block):
        super().__init__()
        self.experts = block.experts

    def forward(self, x):
        return self.experts[0](x) + self.experts[1](x), None


def build(family, **changes):
    name, _, has_experts = family.partition("+")
    prefix, settings = FAMILIES[name]
    settings = settings | EXPERTS[name] if has_experts else settings
    config = getattr(transformers, f"{prefix}Config")(**settings | changes)
    config.use_fast_layer_norm = False  # Llama reads it, but its config does not define it.
    model = getattr(transformers, f"{prefix}ForCausalLM")(config)
    if family == "mixtral":
        for block in model.mixtral.layers:
            block.block_sparse_moe = EveryExpert(block.block_sparse_moe)
    return model


def twins(family, rng, **settings):
    """The weights are large enough for attention to be far from uniform."""
    paddle.seed(0)
    ours = build(family, **settings)
    plain = build(family, **settings | {"use_flash_attention": False})
    for name, parameter in ours.named_parameters():
        if "norm" in name:
            parameter.set_value(rng.uniform(0.5, 1, parameter.shape).astype("float32"))
        elif parameter.ndim == 2 and "A_log" not in name:
            parameter.set_value(rng.normal(0, 0.15, parameter.shape).astype("float32"))
    plain.set_state_dict(ours.state_dict())
    use_slow_mixers(plain)
    return ours, plain


def use_slow_mixers(model):
    for layer in model.sublayers():
        if hasattr(layer, "slow_forward"):
            layer.cuda_kernels_forward = layer.slow_forward


def without_head(model):
    return next(layer for name, layer in model.named_children() if name != "lm_head")


def assert_same_model(ours, plain, ids, **inputs):
    assert_same_passes(
        ours, plain, lambda m: logits_of(m, ids, **inputs), "attention_mask" in inputs
    )
