"""PaddleNLP's LoRA on quantised weights, beside its own layers on the dequantised ones."""

import copy
import inspect

import paddle
import pytest
from paddle import nn
from paddlenlp.peft import LoRAModel
from paddlenlp.peft.lora.lora_layers import LoRALinear

import paddle_kernels as pk
from tests.model_checks import MODEL_TOLERANCE
from tests.models import logits_of
from tests.patched_models import EACH_MODEL, assert_same_model, build, twins
from tests.support import assert_close, assert_equal
from tests.test_patch_user_code import with_adapters

TARGET = "q_proj|q_b_proj|up_proj|down_proj|w2|in_proj|out_proj"


def adapted_twins(family, rng):
    ours, plain = (with_adapters(model, TARGET) for model in twins(family, rng))
    names = pk.quantize(ours, 4, 32, progress=False).layers
    layers, others = (dict(model.named_sublayers()) for model in (ours, plain))
    adapted = [name for name, layer in others.items() if isinstance(layer, LoRALinear)]
    assert adapted and set(adapted) <= set(names)
    for name in names:
        others[name].weight.set_value(layers[name].quantized_weight.dequantize())
    return ours, plain


def one_layer(**options):
    if options.keys() - {"bias_attr", *inspect.signature(LoRALinear.__init__).parameters}:
        pytest.skip("not in this PaddleNLP")
    paddle.seed(0)
    model = nn.Sequential(LoRALinear(32, 16, r=4, **options))
    for parameter in model.parameters():
        parameter.set_value(paddle.randn(parameter.shape))
    return model


@EACH_MODEL
def test_logits_and_the_adapters_gradients(cpu, rng, ids, family):
    ours, plain = adapted_twins(family, rng)
    pk.patch(ours.model)
    assert_same_model(ours, plain, ids())


@pytest.mark.parametrize(
    "options", [{}, {"rslora": True}, {"lora_dropout": 0.5}, {"bias_attr": False}, {"pissa": True}]
)
def test_a_layers_options(cpu, options):
    plain, x = one_layer(**options), paddle.randn([5, 32])
    plain(x)
    ours = copy.deepcopy(plain)
    adapter = ours[0].lora_A
    assert pk.quantize(ours, progress=False).layers == ["0"]
    assert ours[0].lora_A is adapter and "weight" not in ours[0].state_dict()
    plain[0].weight.set_value(ours[0].quantized_weight.dequantize())
    results = []
    for model in (ours, plain):
        paddle.seed(1)
        results.append(model(x))
    assert_close(*results)


@pytest.mark.parametrize("option", ["use_mora", "lora_use_mixer", "pissa", "merged"])
def test_other_formulas_are_left_alone(cpu, option):
    model = one_layer() if option == "merged" else one_layer(**{option: True})
    if option == "merged":
        model[0].merge()
    assert pk.quantize(model, progress=False).left_alone["0"].endswith(".LoRALinear)")


def test_lora_models_own_methods(cpu, rng, ids, tmp_path):
    ours, plain = adapted_twins("llama", rng)
    ours.mark_only_lora_as_trainable()
    assert ours.get_trainable_state_dict().keys() == plain.get_trainable_state_dict().keys()
    expected = logits_of(ours, ids())
    with pytest.raises(NotImplementedError, match="cannot be merged into a quantised weight"):
        ours.merge()
    assert_equal(logits_of(ours, ids()), expected)

    ours.save_pretrained(str(tmp_path))
    base = build("llama")
    base.set_state_dict(plain.model.state_dict())
    merged = LoRAModel.from_pretrained(base, str(tmp_path))
    merged.merge()
    assert_close(logits_of(merged, ids()), expected, tolerance=MODEL_TOLERANCE)

    ours.disable_lora(), plain.disable_lora()
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()), tolerance=MODEL_TOLERANCE)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_load_quantized_keeps_the_adapters(cpu, rng, ids, has_adapters, is_quantized):
    ours = adapted_twins("llama", rng)[0]
    state = {k: v for k, v in ours.model.state_dict().items() if has_adapters or "lora_" not in k}
    loaded = with_adapters(build("llama"), TARGET)
    if is_quantized:
        pk.quantize(loaded, 8, progress=False)
    for name, parameter in loaded.named_parameters():
        if has_adapters and "lora_" in name:
            parameter.set_value(paddle.zeros_like(parameter))
    pk.load_quantized(loaded.model, state)
    assert_equal(logits_of(loaded, ids()), logits_of(ours, ids()))


def test_half_of_an_adapter_is_refused(cpu):
    source = one_layer()
    pk.quantize(source, progress=False)
    state = {key: value for key, value in source.state_dict().items() if key != "0.lora_B"}
    with pytest.raises(ValueError, match=r"0\.lora_B is missing"):
        pk.load_quantized(one_layer(), state)


def test_copies(cpu):
    model, x = one_layer(lora_dropout=0.1), paddle.randn([5, 32])
    model.eval()
    pk.quantize(model, progress=False)
    assert_equal(copy.deepcopy(model)(x), model(x))
