"""`patch` on PaddleFormers' Llama, which needs an environment of its own: scripts/matrix formers"""

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.model_checks import VOCABULARY, assert_same_passes, layers_named
from tests.support import assert_close

transformers = pytest.importorskip("paddleformers.transformers", exc_type=ModuleNotFoundError)

SETTINGS = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SETTINGS |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SETTINGS |= {"fuse_rms_norm": False}  # Paddle's fused norm has no CPU kernel.
PLACES = np.arange(17)
LEFT = np.array([[0], [5]]) <= PLACES
ENDS = np.array([[5] * 5 + [17] * 12, [9] * 9 + [17] * 8], "int32")
INPUTS = {
    "causal": {},
    "left": {"attention_mask": LEFT},
    "right": {"attention_mask": LEFT[:, ::-1].copy()},
    "positions": {"attention_mask": LEFT, "position_ids": LEFT.cumsum(1) - 1},
    "packed": {"attn_mask_startend_row_indices": ENDS[:, None, :, None]},
}


def twins(rng, implementation="eager", **settings):
    models = []
    for chosen in (implementation, "eager"):
        config = transformers.LlamaConfig(**SETTINGS | settings, _attn_implementation=chosen)
        models.append(transformers.LlamaForCausalLM(config))
    ours, plain = models
    for parameter in ours.parameters():
        values = rng.normal(float(parameter.ndim == 1), 0.15, parameter.shape)
        parameter.set_value(values.astype("float32"))
    plain.set_state_dict(ours.state_dict())
    return ours, plain


@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flashmask"])
def test_same_logits_and_gradients(rng, ids, calls, given, implementation):
    ours, plain = twins(rng, implementation)
    patched = pk.patch(ours)
    assert (patched.family, patched.left_alone) == ("llama", {})
    inputs = {name: paddle.to_tensor(values) for name, values in INPUTS[given].items()}
    assert_same_passes(ours, plain, lambda model: model(ids(), **inputs)[0])
    assert calls.pop("attention") >= 2
    assert calls == {"norm": 5, "residual": 3, "rope": 2, "mlp": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True},
        {"lm_head_bias": True, "mlp_bias": True, "attention_bias": True},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    ],
    ids=["plain", "tied", "biases", "recompute"],
)
def test_same_loss(rng, ids, settings):
    ours, plain = twins(rng, **settings)
    assert pk.patch(ours, loss=True).loss == [""]
    labels = paddle.to_tensor(np.where(LEFT, ids().numpy(), -100))
    assert ours(ids(), labels=labels)[1] is None
    assert_same_passes(ours, plain, lambda model: model(ids(), labels=labels)[0])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_padded_generation(rng, ids, calls, implementation):
    ours, plain = twins(rng, implementation)
    pk.patch(ours, loss=True)
    options = {"max_new_tokens": 5, "decode_strategy": "greedy_search", "use_cache": True}
    mask = paddle.to_tensor(LEFT.astype("int64"))
    actual, expected = (
        model.eval().generate(ids(), attention_mask=mask, **options) for model in (ours, plain)
    )
    assert actual[0].tolist() == expected[0].tolist()
    assert_close(actual[1], expected[1], tolerance=2e-4)
    assert calls["attention"] >= 10


@pytest.mark.parametrize("ending", ["layernorm", "self_attn", "k_proj", "down_proj", "lm_head"])
def test_hooks_take_effect(rng, ids, ending):
    def doubled(_, __, y):
        return (2 * y[0], *y[1:]) if isinstance(y, tuple) else 2 * y

    ours, plain = twins(rng)
    pk.patch(ours, loss=True)
    for layer in (*layers_named(ours, ending), *layers_named(plain, ending)):
        layer.register_forward_post_hook(doubled)
    inputs = {"labels": ids(), "attention_mask": paddle.to_tensor(LEFT)}
    assert_same_passes(ours, plain, lambda model: model(ids(), **inputs)[0])
