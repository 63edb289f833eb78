"""paddle_kernels.patch, on models that were built without the kernels."""

import copy
import pickle
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_kernels as pk
from paddle_kernels.patching import switching
from tests.models import generate, logits_of, train
from tests.patched_models import (
    EACH_FAMILY,
    EACH_MODEL,
    build,
    twins,
    use_slow_mixers,
    without_head,
)
from tests.support import Input, assert_close, assert_equal

SWITCHES = ("norm", "residual_norm", "rope", "attention", "mlp")
# In a forward: norms, fused additions, rotations, attentions and gated activations.
COUNTS = dict.fromkeys(("llama", "qwen2", "qwen2_moe", "gemma", "mistral"), (5, 3, 2, 2, 2)) | {
    "mixtral": (5, 3, 2, 2, 4),
    "deepseek_v2": (9, 3, 2, 2, 2),
    "gpt": (5, 3, 0, 2, 0),
    "mamba": (3, 1, 0, 0, 0),
    "jamba": (8, 3, 0, 1, 2),
}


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
    norms, additions, rotations, attentions, mlps = COUNTS[family]
    assert (patched.family, len(patched.norm), len(patched.rope)) == (family, norms, rotations)
    assert (len(patched.residual_norm), len(patched.attention)) == (2, attentions)
    assert (len(patched.mlp), patched.loss, patched.left_alone) == (mlps, [], {})
    assert set(patched.norm) <= set(dict(ours.named_sublayers()))
    assert list(ours.state_dict()) == list(before)
    assert all(before[key] is value for key, value in ours.state_dict().items())

    logits_of(plain, ids())
    assert not calls
    logits_of(ours, ids())
    expected = Counter(norm=norms, residual=additions, rope=rotations, mlp=mlps)
    assert calls == expected + Counter(attention=attentions * (device == "cpu"))  # In fp32.
    assert_same_training(ours, plain, ids(), 20)


@pytest.mark.parametrize(
    "switch, expected",
    [("norm", {"norm": 5}), ("residual_norm", {"norm": 3, "residual": 3})]
    + [(switch, {switch: 2}) for switch in ("rope", "attention", "mlp")],
)
def test_each_switch_alone_then_the_rest(cpu, rng, ids, calls, switch, expected):
    ours, plain = twins("llama", rng)
    patched = pk.patch(ours, **{name: name == switch for name in SWITCHES})
    assert [name for name in SWITCHES if getattr(patched, name)] == [switch]
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))
    assert calls == expected

    calls.clear()
    patched = pk.patch(ours)
    assert [name for name in SWITCHES if not getattr(patched, name)] == [switch]
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))
    assert calls == {"norm": 5, "residual": 3, "rope": 2, "attention": 2, "mlp": 2}
    assert {*patched.left_alone} == {switch}
    assert {*patched.left_alone[switch].values()} == {"already switched"}


@EACH_MODEL
def test_generation_hidden_states_hooks_and_copies(cpu, rng, ids, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    ours = copy.deepcopy(ours)
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()
    options = {"input_ids": ids(), "output_hidden_states": True, "return_dict": True}
    states = (without_head(model)(**options).hidden_states for model in (ours, plain))
    for pair in zip(*states, strict=True):
        assert_close(*pair)

    seen = []
    for model in (ours, plain):
        block = next(layer for name, layer in model.named_sublayers() if name.endswith("layers.0"))
        block.register_forward_post_hook(lambda _, __, y: seen.append(y))
        logits_of(model, ids())
    assert_close(*(y[0] if isinstance(y, tuple) else y for y in seen))


@pytest.mark.parametrize("settings", [{"normalize_before": False}, {"use_fused_dropout_add": True}])
def test_gpt_blocks_of_another_form_keep_their_additions(cpu, rng, ids, settings):
    ours, plain = twins("gpt", rng, **settings)
    assert not pk.patch(ours).residual_norm
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))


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
    assert str(patched).endswith("norm left 3 alone: it has a forward of its own")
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


@EACH_FAMILY
def test_a_model_in_float64_runs_its_own_code(cpu, ids, request, family):
    request.addfinalizer(lambda: paddle.set_default_dtype("float32"))
    paddle.set_default_dtype("float64")
    ours, plain = build(family), build(family)
    plain.set_state_dict(ours.state_dict())
    use_slow_mixers(plain)
    pk.patch(ours, loss=True)
    assert_equal(logits_of(ours, ids()), logits_of(plain, ids()))


def test_not_a_layer():
    with pytest.raises(TypeError, match=r"patch: model must be a paddle\.nn\.Layer, got str"):
        pk.patch("llama")
    with pytest.raises(TypeError, match=r"unpatch: model must be a paddle\.nn\.Layer"):
        pk.unpatch(None)


@EACH_MODEL
def test_unpatch(cpu, rng, ids, calls, family):
    ours, _ = twins(family, rng)
    expected = logits_of(ours, ids())
    first = pk.patch(ours, loss=True)
    pk.unpatch(ours)
    assert_equal(logits_of(ours, ids()), expected)
    assert not calls
    assert pk.patch(ours, loss=True) == first


class Scale(nn.Layer):
    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Negated(Scale):
    def forward(self, x):
        return -super().forward(x)


def scale_with_kernel(_, x):
    return pk.rms_norm(x)


def test_a_rule_for_the_users_class(cpu, rng, calls):
    model, x = nn.Sequential(Scale(), Negated()), Input(rng.standard_normal((3, 8))).tensor()
    expected, rules = model(x), [pk.Rule("norm", Scale, scale_with_kernel)]
    assert not pk.patch(model, norm=False, rules=rules).norm
    patched = pk.patch(model, rules=rules)
    assert patched.norm == ["0"]
    assert patched.left_alone == {"norm": {"1": "it has a forward of its own"}}
    assert pk.patch(model, rules=rules).left_alone["norm"]["0"] == "already switched"
    assert_close(pickle.loads(pickle.dumps(model))(x), expected)
    assert calls == {"norm": 1}
    pk.unpatch(model)
    assert_equal(model(x), expected)


def test_a_users_rule_comes_before_ours(cpu, rng, ids):
    (ours, plain), seen = twins("llama", rng), []

    def forward(layer, x):
        seen.append(type(x))
        return type(layer).forward(layer, x)

    pk.patch(ours)
    pk.patch(ours, rules=[pk.Rule("norm", type(ours.llama.norm), forward)])
    pk.patch(ours)
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()))
    assert seen == [paddle.Tensor] * 5


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: pk.Rule("norms", Scale, print), ValueError, "switch must be one of norm,"),
        (lambda: pk.Rule("norm", Scale(), print), TypeError, "classes must be subclasses"),
        (lambda: pk.Rule("norm", Scale, None), TypeError, "forward must be a function"),
        (lambda: pk.patch(Scale(), rules=[print]), TypeError, "rules must be a list of"),
    ],
)
def test_bad_rules(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_untested_version_gets_one_warning(cpu, rng, monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "patch")
        pk.patch(twins("llama", rng)[0])
    model = twins("llama", rng)[0]
    monkeypatch.setattr(sys.modules["paddlenlp"], "__version__", "3.1.0")
    with pytest.warns(UserWarning, match="paddlenlp 3.1.0 has not been tested") as caught:
        pk.patch(model)
    assert len(caught) == 1


def test_missing_extensions(cpu, rng, ids, calls, monkeypatch):
    def native(name):
        if name in ("flash_attention", "loss"):
            raise ImportError(f"the {name} extension is not installed")

    monkeypatch.setattr(switching, "native", native)
    model = twins("llama", rng)[0]
    with pytest.raises(ImportError, match="the loss extension"):
        pk.patch(model, loss=True)
    logits_of(model, ids())
    assert not calls
    patched = pk.patch(model)
    assert patched.mlp and not patched.attention
    assert "self_attn and 1 more alone: the flash_attention extension is not" in str(patched)


@pytest.mark.parametrize(
    "extension, use",
    [
        ("fused_ln", "pk.patch(model)"),
        ("weight_only", "pk.quantize(model)"),
        ("fp8", "pk.fp8.convert(model)"),
        ("moe", "pk.moe_route(paddle.ones([2, 8]), 2)"),
        ("causal_conv1d_cuda_pd", "import mamba_ssm_paddle.ops.causal_conv1d_interface"),
    ],
)
def test_an_install_of_one_extension(extension, use):
    program = f"""
import zlib, paddle, paddle_kernels as pk
from paddle_kernels._runtime import loading
paddle.set_device("cpu")
loading.installed_folder = {{"{extension}": loading.installed_folder("{extension}")}}.get
model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.LayerNorm(8))
{use}
assert model(paddle.ones([2, 8])).isfinite().all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_pickle_of_format_1(cpu, rng, calls):
    layer = nn.LayerNorm(8)
    stored = Path(__file__).with_name("saved") / "patched-norm-1.pickle"
    vars(layer).update(pickle.loads(stored.read_bytes()))
    layer(Input(rng.standard_normal((3, 8))).tensor())
    assert calls == {"norm": 1}
