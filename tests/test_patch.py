"""paddle_kernels.patch, on models that were built without the kernels."""

import copy
from collections import Counter

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_kernels as pk
from paddle_kernels import layers
from tests.models import VOCABULARY, build, generate, logits_of, train
from tests.support import Input, assert_close, assert_equal

# family: its norm layers, the additions that are fused in a forward, and its rotations
FAMILIES = {
    "llama": (5, 3, 2),
    "qwen2": (5, 3, 2),
    "gemma": (5, 3, 2),
    "gpt": (5, 3, 0),
    "mamba": (3, 1, 0),
    "jamba": (8, 3, 0),
}
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def calls(monkeypatch):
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
    return counts


@pytest.fixture
def ids():
    """A function, so that the tensor is made once the device is set."""
    return lambda: paddle.to_tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 17)))


def twins(family, rng, **settings):
    paddle.seed(0)
    ours, plain = build(family, **settings), build(family, **settings)
    for name, parameter in ours.named_parameters():
        if "norm" in name:
            parameter.set_value(rng.uniform(0.5, 1, parameter.shape).astype("float32"))
    plain.set_state_dict(ours.state_dict())
    return ours, plain


def assert_same_training(ours, plain, ids, steps):
    """At a higher rate, a change of one ulp in the weights grows beyond the tolerance."""
    losses = train(ours, ids, steps, rate=0.01)
    np.testing.assert_allclose(losses, train(plain, ids, steps, 0.01), rtol=2e-4, equal_nan=False)
    assert losses[-1] < losses[0]


@EACH_FAMILY
def test_same_parameters_and_losses(device, rng, ids, calls, family):
    ours, plain = twins(family, rng)
    before = dict(ours.state_dict())
    patched = pk.patch(ours)
    norms, additions, rotations = FAMILIES[family]
    assert (patched.family, len(patched.norm), len(patched.rope)) == (family, norms, rotations)
    assert len(patched.residual_norm) == 2
    assert set(patched.norm) <= set(dict(ours.named_sublayers()))
    assert list(ours.state_dict()) == list(before)
    assert all(before[key] is value for key, value in ours.state_dict().items())

    logits_of(plain, ids())
    assert not calls
    logits_of(ours, ids())
    assert calls == Counter(norm=norms, residual=additions, rope=rotations)
    assert_same_training(ours, plain, ids(), 20)


@pytest.mark.parametrize(
    "switch, expected",
    [("norm", {"norm": 5}), ("residual_norm", {"norm": 3, "residual": 3}), ("rope", {"rope": 2})],
)
def test_each_switch_alone_then_the_rest(cpu, rng, ids, calls, switch, expected):
    ours, plain = twins("llama", rng)
    switches = ("norm", "residual_norm", "rope")
    patched = pk.patch(ours, **{name: name == switch for name in switches})
    assert [name for name in switches if getattr(patched, name)] == [switch]
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))
    assert calls == expected

    calls.clear()
    patched = pk.patch(ours)
    assert [name for name in switches if not getattr(patched, name)] == [switch]
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))
    assert calls == {"norm": 5, "residual": 3, "rope": 2}


@EACH_FAMILY
def test_generation_hidden_states_hooks_and_copies(cpu, rng, ids, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    ours = copy.deepcopy(ours)
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()
    options = {"input_ids": ids(), "output_hidden_states": True, "return_dict": True}
    for pair in zip(*(model(**options).hidden_states for model in (ours, plain)), strict=True):
        assert_close(*pair)

    seen = []
    for model in (ours, plain):
        block = next(layer for name, layer in model.named_sublayers() if name.endswith("layers.0"))
        block.register_forward_post_hook(lambda _, __, y: seen.append(y))
        logits_of(model, ids())
    assert_close(*(y[0] if isinstance(y, tuple) else y for y in seen))


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("granularity", ["full", "full_attn"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(cpu, rng, ids, monkeypatch, family, granularity, reentrant):
    if paddle.__version__ < "3" and not reentrant:
        pytest.skip("Paddle 2.6 refuses this mode on the CPU")
    ours, plain = twins(family, rng)
    pk.patch(ours)
    ours.config.recompute_use_reentrant = reentrant
    for layer in ours.sublayers():
        if hasattr(layer, "enable_recompute"):
            layer.enable_recompute = layer.layerwise_recompute = True
            layer.recompute_granularity = granularity
    assert_same_training(ours, plain, ids(), 3)


@pytest.mark.parametrize("settings", [{"normalize_before": False}, {"use_fused_dropout_add": True}])
def test_gpt_blocks_of_another_form_keep_their_additions(cpu, rng, ids, settings):
    ours, plain = twins("gpt", rng, **settings)
    assert not pk.patch(ours).residual_norm
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 cannot convert even a plain Llama")
def test_llama_in_a_static_graph(cpu, rng, ids, calls, tmp_path):
    ours, plain = twins("llama", rng)
    pk.patch(ours)
    ours.eval()
    graph = paddle.jit.to_static(ours, [InputSpec([None, None], "int64")], full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "model"))
    assert calls["norm"] and calls["rope"]
    assert_close(paddle.jit.load(str(tmp_path / "model"))(ids()), logits_of(plain, ids()))


class Shifted(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


def test_unknown_model(device, rng, calls):
    plain = nn.Sequential(
        nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm([3, 8], 1e-3, bias_attr=False), Shifted(8)
    )
    ours = copy.deepcopy(plain)
    with pytest.warns(UserWarning, match=r"Sequential is not a model .* were switched \(2\)"):
        patched = pk.patch(ours)
    assert (patched.family, patched.norm) == (None, ["0", "2"])
    assert str(patched).startswith("Unknown model: 2 norms")
    x = Input(rng.standard_normal((2, 3, 8))).tensor()
    assert_close(ours(x), plain(x))
    assert calls == {"norm": 2}
    assert ours[0](input=x.astype("bfloat16")).dtype == paddle.bfloat16


def test_float64_is_left_to_paddle(cpu, rng):
    layer, x = (
        nn.LayerNorm(8, weight_attr=False, bias_attr=False),
        Input(rng.random((2, 8)), "float64"),
    )
    expected = layer(x.tensor())
    with pytest.warns(UserWarning):
        pk.patch(layer)
    assert_equal(layer(x.tensor()), expected)


def test_not_a_layer():
    with pytest.raises(TypeError, match=r"patch: model must be a paddle\.nn\.Layer, got str"):
        pk.patch("llama")
