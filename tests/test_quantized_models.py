"""`quantize` and `load_quantized`, beside a twin that holds the dequantised weights."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_kernels as pk
from tests.model_checks import MODEL_TOLERANCE, take_gradients
from tests.models import generate, logits_of
from tests.patched_models import EACH_FAMILY, NEEDS_PADDLE_3, build, twins
from tests.support import assert_close, assert_equal, peak_bytes


def quantized_twins(family, rng, **settings):
    ours, plain = twins(family, rng, **settings)
    result = pk.quantize(ours, 4, 32, progress=False)
    layers, others = (dict(model.named_sublayers()) for model in (ours, plain))
    assert len(result.layers) >= 4 and not any("lm_head" in name for name in result.layers)
    for name in result.layers:
        others[name].weight.set_value(layers[name].quantized_weight.dequantize())
    return ours, plain


def size_of(model):
    state = model.state_dict()
    return sum(int(t.size) * t.element_size() for n, t in state.items() if "format" not in n)


@EACH_FAMILY
@pytest.mark.parametrize("patches", [False, True])
def test_generates_saves_and_loads(cpu, rng, ids, tmp_path, family, patches):
    ours, plain = quantized_twins(family, rng)
    paddle.save(ours.state_dict(), str(tmp_path / "model.pdparams"))
    loaded = build(family)
    if patches:
        pk.patch(ours), pk.patch(loaded)
    pk.load_quantized(loaded, paddle.load(str(tmp_path / "model.pdparams")))
    expected = generate(plain, ids())[0].tolist()
    assert generate(ours, ids())[0].tolist() == generate(loaded, ids())[0].tolist() == expected
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()), tolerance=MODEL_TOLERANCE)
    for same in (loaded, copy.deepcopy(ours)):
        assert_equal(logits_of(same, ids()), logits_of(ours, ids()))


@pytest.mark.parametrize("is_tied", [False, True])
def test_save_pretrained(cpu, rng, ids, tmp_path, is_tied):
    ours = quantized_twins("llama", rng, tie_word_embeddings=is_tied)[0]
    ours.save_pretrained(str(tmp_path))
    loaded = build("llama", tie_word_embeddings=is_tied)
    pk.load_quantized(loaded, paddle.load(str(tmp_path / "model_state.pdparams")))
    assert_equal(logits_of(loaded, ids()), logits_of(ours, ids()))


def test_an_adapter_trains_beside_it(cpu, rng):
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4, bias_attr=False))
    pk.quantize(model, progress=False)
    adapter = nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 16))
    x, target = (paddle.to_tensor(rng.standard_normal((4, n), "float32")) for n in (16, 4))
    optimizer, losses = paddle.optimizer.Adam(0.05, parameters=adapter.parameters()), []
    for _ in range(100):
        losses.append((model[1](model[0](x) + adapter(x)) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    assert float(losses[-1]) < 0.05 * float(losses[0])


@EACH_FAMILY
def test_gradients_pass_through(cpu, rng, ids, family):
    ours, plain = quantized_twins(family, rng)
    pk.patch(ours)
    for model in (ours, plain):
        logits_of(model, ids()).sin().sum().backward()
    actual, expected = map(take_gradients, (ours, plain))
    assert any("layers.0" in name and "norm" in name for name in actual)
    for name in actual.keys() - {name for name in actual if name.endswith("k_proj.bias")}:
        assert_close(actual[name], expected[name], name, MODEL_TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt"])
@NEEDS_PADDLE_3
def test_export(cpu, rng, ids, tmp_path, family):
    ours, plain = quantized_twins(family, rng, use_cache=False)
    ours.eval()
    graph = paddle.jit.to_static(ours, [InputSpec([2, 17], "int64")], full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert_close(loaded(ids()), logits_of(plain, ids()), tolerance=MODEL_TOLERANCE)


def test_says_what_it_did(cpu, capsys):
    names = ["plain", "hooked", "tied", "also_tied", "gate", "gate_proj"]
    model = nn.Sequential(*((name, nn.Linear(128, 128)) for name in names))
    model.hooked.register_forward_pre_hook(lambda *_: None)
    model.tied.weight = model.also_tied.weight
    before, bias = size_of(model), model.plain.bias
    result = pk.quantize(model)
    assert result.layers == ["plain", "gate_proj"] and model.plain.bias is bias
    assert list(result.left_alone) == ["hooked", "tied", "also_tied", "gate"]
    assert result.bytes_saved == before - size_of(model) == 2 * 128 * (512 - 64 - 4)
    assert "2/2" in capsys.readouterr().out
    assert result.left_alone["hooked"] == "it has a hook"
    assert "2 left alone: its weight is shared" in str(result)
    assert pk.quantize(model, skip=[]).layers == ["gate"]


def test_memory_falls_layer_by_layer(device):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
    with peak_bytes() as peak:
        pk.quantize(model, 8, progress=False)
    assert peak.value < 512 * 512 * 2


def test_a_change_of_dtype_keeps_the_codes(cpu, rng):
    model = nn.Sequential(nn.Linear(40, 8))
    pk.quantize(model, 8, 32, zero_point=True, progress=False)
    x = paddle.to_tensor(rng.standard_normal((3, 40)).astype("float16"))
    expected = model(x)
    model.to(dtype="float16")
    assert model[0].scales.dtype == paddle.float16
    assert_close(model(x), expected)


def test_a_layer_loads_other_bits(cpu, rng):
    values = paddle.to_tensor(rng.standard_normal((40, 40), "float32"))
    first = pk.QuantizedLinear(pk.quantize_weight(values), values[0])
    second = pk.QuantizedLinear(pk.quantize_weight(values, 8, 32, True), values[1])
    for target, source in ((copy.deepcopy(first), second), (copy.deepcopy(second), first)):
        assert target.set_state_dict(source.state_dict()) == ([], [])
        assert_equal(target(values), source(values))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state.pop("1.scales"), r"1\.scales is missing"),
        (lambda state: state.pop("1.format"), r"1\.format is missing"),
        (lambda state: state.pop("1.bias"), r"1\.bias is missing"),
        (lambda state: state.update(extra=np.ones(1)), "extra is not the model's"),
        (lambda state: state.update({"1.bias": np.ones(3)}), r"1\.bias must have shape \[8\]"),
    ],
)
def test_a_bad_state_leaves_the_model_as_it_was(cpu, change, message):
    source, target = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    pk.quantize(source, progress=False)
    state, x = dict(source.state_dict()), paddle.ones([1, 8])
    change(state)
    expected = target(x)
    with pytest.raises(ValueError, match=message):
        pk.load_quantized(target, state)
    assert_equal(target(x), expected)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", ["subclass", "hook", "quantised, with a hook"])
def test_loading_drops_none_of_the_users_code(cpu, kind):
    source, x = nn.Sequential(nn.Linear(8, 8)), paddle.ones([1, 8])
    pk.quantize(source, progress=False)
    target = nn.Sequential((Doubled if kind == "subclass" else nn.Linear)(8, 8))
    if "quantised" in kind:
        pk.quantize(target, 8, progress=False)
    if "hook" in kind:
        target[0].register_forward_post_hook(lambda layer, inputs, y: 2 * y)
    if "quantised" in kind:
        pk.load_quantized(target, source.state_dict())
        assert_equal(target(x), 2 * source(x))
    else:
        with pytest.raises(ValueError, match="0 has a hook, a forward or a kind of adapter"):
            pk.load_quantized(target, source.state_dict())


def test_a_model_in_fp8_loads_a_quantized_one(cpu):
    source, target = (nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
    pk.quantize(source, progress=False)
    pk.fp8.convert(target, "delayed")
    pk.load_quantized(target, source.state_dict())
    assert_equal(target(paddle.ones([1, 8])), source(paddle.ones([1, 8])))
