"""Hooks, wrappers, replaced functions, adapters, copies and pickles work as without `patch`."""

import copy
import functools
import gc
import os
import pickle
import subprocess
import sys
import weakref

import paddle
import pytest
from paddle import nn
from paddlenlp.peft import LoRAConfig, LoRAModel

import paddle_kernels as pk
from tests.model_checks import MODEL_TOLERANCE, layers_named
from tests.models import generate, logits_of
from tests.patched_models import (
    EACH_ATTENDING,
    EACH_MODEL,
    ROTATING,
    assert_same_model,
    build,
    twins,
    without_head,
)
from tests.support import assert_close

BEFORE_OR_AFTER = pytest.mark.parametrize("patches_first", [False, True])
EACH_MIXER = pytest.mark.parametrize("family", ["mamba", "jamba"])


def changed_twins(family, rng, patches_first, change, **settings):
    ours, plain = twins(family, rng, **settings)
    if patches_first:
        pk.patch(ours)
    change(ours), change(plain)
    if not patches_first:
        pk.patch(ours)
    return ours, plain


def assert_plain_values(values):
    for value in values:
        if isinstance(value, tuple | list):
            assert_plain_values(value)
        else:
            assert not type(value).__module__.startswith("paddle_kernels"), value


def doubled(result):
    return result * 2 if isinstance(result, paddle.Tensor) else result


def hook(layer):
    layer.register_forward_pre_hook(lambda _, inputs: assert_plain_values(inputs))
    layer.register_forward_post_hook(lambda _, __, y: assert_plain_values([y]) or doubled(y))


def wrap(layer):
    forward = layer.forward

    @functools.wraps(forward)
    def wrapper(*arguments, **keywords):
        assert_plain_values([arguments, *keywords.values()])
        return doubled(forward(*arguments, **keywords))

    layer.forward = wrapper


@EACH_MODEL
@BEFORE_OR_AFTER
@pytest.mark.parametrize("observe", [hook, wrap])
@pytest.mark.parametrize(
    "endings",
    [
        ("1.input_layernorm", "1.norm1", "1.norm", "0.post_attention_layernorm", "0.norm2"),
        ("layers.0", "1.self_attn", "1.mixer"),
        ("k_proj", "up_proj", "down_proj", "w2", "act_fn", "in_proj", "dt_proj", "conv1d"),
    ],
    ids=["norms", "blocks", "projections"],
)
def test_user_code_sees_tensors_and_takes_effect(
    cpu, rng, ids, family, patches_first, observe, endings
):
    def change(model):
        for layer in layers_named(model, *endings):
            observe(layer)

    assert_same_model(*changed_twins(family, rng, patches_first, change), ids())


class Doubled(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, inner.weight

    def forward(self, x):
        return self.inner(x) * 2 + x.mean()


@EACH_MODEL
@BEFORE_OR_AFTER
def test_a_replaced_norm(cpu, rng, ids, family, patches_first):
    def change(model):
        (block,) = layers_named(model, "layers.1")
        name = next(n for n, _ in block.named_children() if "norm" in n)
        setattr(block, name, Doubled(getattr(block, name)))

    assert_same_model(*changed_twins(family, rng, patches_first, change), ids())


@EACH_MODEL
@BEFORE_OR_AFTER
def test_a_forward_replaced_in_the_class(cpu, rng, ids, monkeypatch, family, patches_first):
    ours, plain = twins(family, rng)
    if patches_first:
        pk.patch(ours)
    for layer in layers_named(ours, "1.self_attn", "1.input_layernorm", "1.norm1", "1.norm"):
        forward = type(layer).forward

        def replaced(*arguments, forward=forward, **keywords):
            assert_plain_values([arguments, *keywords.values()])
            return doubled(forward(*arguments, **keywords))

        monkeypatch.setattr(type(layer), "forward", replaced)
    pk.patch(ours)
    assert_same_model(ours, plain, ids())


@pytest.mark.parametrize("family", ROTATING)
@BEFORE_OR_AFTER
@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half", "repeat_kv", "swiglu"])
def test_a_replaced_function_is_kept(cpu, rng, ids, monkeypatch, family, patches_first, name):
    ours, plain = twins(family, rng)
    module = sys.modules[type(ours).__module__]
    if patches_first:
        pk.patch(ours)
        logits_of(ours, ids())
    if function := getattr(module, name, None):

        @functools.wraps(function)
        def replaced(*arguments):
            result = function(*arguments)
            return tuple(map(doubled, result)) if isinstance(result, tuple) else result * 2

        monkeypatch.setattr(module, name, replaced)
    if not patches_first:
        assert (f"its {name} has been replaced" in str(pk.patch(ours))) == bool(function)
    assert_same_model(ours, plain, ids())


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_replaced_attention_function_is_kept(cpu, rng, ids, family):
    def change(model):
        for layer in layers_named(model, "1.self_attn"):
            layer.attn_func = lambda q, _, k, v, mask, *__, **___: (
                (q * k + v).flatten(2) + mask.max()
            )

    assert_same_model(*changed_twins(family, rng, True, change), ids())


@EACH_MODEL
def test_pickles_copies_and_deletion(cpu, rng, ids, calls, family):
    # Neither a tied Mamba nor Jamba's fast path survives pickling, even unpatched.
    settings = (
        {"tie_word_embeddings": False, "use_mamba_kernels": False} if "amba" in family else {}
    )
    ours, plain = twins(family, rng, **settings)
    pk.patch(ours, loss=True)
    expected = logits_of(without_head(plain), ids())
    pickles = [pickle.dumps(ours)] if paddle.__version__ >= "3" else []  # 2.6 pickles no tensor.
    for other in (*map(pickle.loads, pickles), copy.deepcopy(ours)):
        calls.clear()
        # Patched or not, a head fails on the plain tensor that its weight is unpickled as.
        assert_close(logits_of(without_head(other), ids()), expected, tolerance=MODEL_TOLERANCE)
        assert calls["residual"]

    def survivors(patches):
        gc.collect()
        gc.disable()
        try:
            model = build(family, **settings)
            if patches:
                pk.patch(model, loss=True)
            model(input_ids=ids(), labels=ids(), return_dict=False)[0].backward()
            references = [weakref.ref(layer) for layer in model.sublayers(include_self=True)]
            del model
            return sum(reference() is not None for reference in references)
        finally:
            gc.enable()

    assert survivors(True) == survivors(False)


def with_adapters(model, target):
    paddle.seed(1)
    adapted = LoRAModel(model, LoRAConfig(target_modules=[f".*({target})"], r=4, lora_alpha=8))
    adapted.mark_only_lora_as_trainable()
    # With frozen weights, the gradient of Paddle 3.3's own LayerNorm is wrong on the CPU.
    for layer in layers_named(model, "norm1", "norm2", "decoder.norm"):
        layer.weight.stop_gradient = layer.bias.stop_gradient = False
    adapters = [p for name, p in adapted.named_parameters() if "lora_" in name]
    assert adapters
    for parameter in adapters:
        parameter.set_value(paddle.randn(parameter.shape) * 0.1)
    return adapted


@EACH_ATTENDING
@BEFORE_OR_AFTER
def test_lora(cpu, rng, ids, family, patches_first):
    change = functools.partial(with_adapters, target="q_proj|q_b_proj|gate_proj|down_proj|w2")
    assert_same_model(*changed_twins(family, rng, patches_first, change), ids())


@EACH_MIXER
@BEFORE_OR_AFTER
@pytest.mark.parametrize("target", ["in_proj", "x_proj", "dt_proj", "out_proj"])
def test_lora_on_a_mixer(device, rng, ids, family, patches_first, target):
    change = functools.partial(with_adapters, target=target)
    ours, plain = changed_twins(family, rng, patches_first, change)
    assert_same_model(ours, plain, ids())
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()


@pytest.mark.parametrize("target", ["x_proj", "dt_proj", "out_proj"])
def test_lora_on_a_mamba_that_is_not_patched_names_patch(cpu, rng, ids, target):
    model = with_adapters(twins("mamba", rng)[0], target)
    model.train()
    with pytest.raises(RuntimeError, match=rf"hook on {target}\. Call paddle_kernels\.patch"):
        model(input_ids=ids())


@EACH_MIXER
def test_a_mixer_with_gelu(cpu, rng, ids, family):
    ours, plain = twins(family, rng, hidden_act="gelu")
    for set_mode in (ours.eval, ours.train):
        set_mode()
        with pytest.raises(RuntimeError, match=r"SiLU in place of .* paddle_kernels\.patch"):
            logits_of(ours, ids())
    pk.patch(ours)
    assert_same_model(ours, plain, ids())
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()


@EACH_MIXER
@pytest.mark.parametrize("patches", [False, True])
def test_a_convolution_wider_than_the_kernels(cpu, rng, ids, family, patches):
    ours, plain = twins(family, rng, conv_kernel=9, mamba_d_conv=9)
    if patches:
        pk.patch(ours)
    assert_same_model(ours, plain, ids())
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()


def test_the_off_switch():
    program = (
        "import zlib, paddlenlp.transformers.mamba.modeling as m; exit(m.is_fast_path_available)"
    )
    environment = os.environ | {"PADDLE_KERNELS_MAMBA": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
