"""A tiny model of each family that `patch` knows, beside a twin that runs PaddleNLP's own code."""

from collections import Counter

import numpy as np
import paddle
import pytest
from paddlenlp import transformers

import paddle_kernels as pk
from paddle_kernels import layers
from paddle_kernels.patching import mlp
from tests.models import COMMON, GPT, GROUPED, JAMBA, TRANSFORMER, VOCABULARY, logits_of
from tests.support import assert_close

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
FAMILIES = {n: f for n, f in FAMILIES.items() if hasattr(transformers, f"{f[0]}Config")}
ATTENDING = [name for name in FAMILIES if name != "mamba"]
ROTATING = [name for name in ATTENDING if name not in ("gpt", "jamba")]
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
EACH_ATTENDING = pytest.mark.parametrize("family", ATTENDING)
NEEDS_PADDLE_3 = pytest.mark.skipif(
    paddle.__version__ < "3", reason="fails on Paddle 2.6 unpatched"
)
# Of a tensor's typical size. Sums in another order, through two layers and their backward.
MODEL_TOLERANCE = 2e-4


class EveryExpert(paddle.nn.Layer):
    """In place of Mixtral's expert block, which fails on Paddle 3.3."""

    def __init__(self, block):
        super().__init__()
        self.experts = block.experts

    def forward(self, x):
        return self.experts[0](x) + self.experts[1](x), None


def build(family, **changes):
    prefix, settings = FAMILIES[family]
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


def layers_named(model, *endings):
    return [layer for name, layer in model.named_sublayers() if name.endswith(endings)]


def take_gradients(model):
    named = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    for parameter in model.parameters():
        parameter.clear_gradient(False)
    return named


def assert_same_passes(ours, plain, run, is_padded=False):
    """Compares what `run` gives for each model, and the gradients of a random sum of it."""
    results = [run(model) for model in (ours, plain)]
    # GPT adds -10000 to the scores of padding, which leaves them steps of 2^-10.
    tolerance = 2 * 2**-10 if is_padded and layers_named(plain, "norm1") else MODEL_TOLERANCE
    assert_close(*results, "result", tolerance)
    weights = np.random.default_rng(0).standard_normal(results[0].shape).astype("float32")
    for result in results:
        (result * paddle.to_tensor(weights)).sum().backward()
    actual, expected = map(take_gradients, (ours, plain))
    assert expected and actual.keys() == expected.keys()
    for name, gradient in expected.items():
        if not name.endswith("k_proj.bias"):  # Without a rotation, this one is rounding alone.
            assert_close(actual[name], gradient, name, tolerance)


def assert_same_model(ours, plain, ids, **inputs):
    assert_same_passes(
        ours, plain, lambda m: logits_of(m, ids, **inputs), "attention_mask" in inputs
    )


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of our functions, by switch."""
    counts = Counter()

    def watch(owner, name, kind):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            counts.update([kind] + ["residual"] * ("residual" in keywords))
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    watch(pk, "rms_norm", "norm")
    watch(layers, "layer_norm", "norm")
    watch(pk, "rotary_embedding_cached", "rope")
    watch(pk, "flash_attention", "attention")
    for owner, name in ((pk, "swiglu"), (pk, "geglu"), (mlp, "project_gated")):
        watch(owner, name, "mlp")
    return counts


@pytest.fixture
def ids():
    """A function, so that the tensor is made once the device is set."""
    return lambda: paddle.to_tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 17)))
