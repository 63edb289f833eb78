"""The FP8 layers: delayed scaling, recompute, kept weights, and whole models."""

import copy
import itertools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import paddle_kernels as pk
from paddle_kernels import fp8
from paddle_kernels.fp8 import operator, state
from paddle_kernels.fp8.prologue import Prologue
from paddle_kernels.fp8.quantized import Form, cast
from paddle_kernels.patching.projections import share_input
from tests.model_checks import take_gradients
from tests.models import generate, logits_of, train
from tests.patched_models import EACH_MODEL, NEEDS_PADDLE_3, twins
from tests.support import (
    TOLERANCE,
    Input,
    as_list,
    assert_close,
    assert_equal,
    held_bytes,
    to_numpy,
)

EACH_RECIPE = pytest.mark.parametrize("recipe", ["current", "delayed", "blockwise"])


def normal(rng, *shape, size=1.0):
    return Input(size * rng.standard_normal(shape)).tensor()


def step(layer, x_size, dy_size):
    y = layer(paddle.full([3, 4], float(x_size)))
    y.backward(paddle.full(y.shape, float(dy_size)))
    return y


def identity(**options):
    layer = fp8.Linear(4, 4, bias_attr=False, recipe="delayed", **options)
    layer.weight.set_value(np.eye(4, dtype="float32"))
    return layer


def test_delayed_scales_follow_the_history(device):
    layer, seen = identity(history_length=2), []
    for sizes in [(2, 8), (7, 1), (1, np.inf), (np.nan, 0), (0, 0), (1, 1)]:
        step(layer, *sizes)
        seen.append(layer.fp8.scales_v1.tolist())
    amaxes = [(448, 57344), (2, 8), (7, 8), (7, 1), (1, 1), (1, 1)]
    assert seen == [[448 / x, 57344 / dy] for x, dy in amaxes]


@pytest.mark.parametrize("length", [1, 1024, 2500])
def test_a_long_history_moves_down(device, rng, length):
    layer = identity(history_length=length)
    history = rng.uniform(1, 2, (length, 2)).astype("float32")
    layer.fp8.amax_history_v1.set_value(history)
    step(layer, 3, 5)
    assert np.array_equal(layer.fp8.amax_history_v1.numpy(), [[3, 5], *history[:-1]])
    assert np.array_equal(layer.fp8.scales_v1.numpy(), np.float32([448, 57344]) / history.max(0))


def test_delayed_scaling_saturates_for_one_step_and_never_in_evaluation(device):
    layer = identity()
    assert_close(step(layer, 1e-6, 1e-9), np.full((3, 4), 1e-6))
    assert_close(layer.weight.grad, np.full((4, 4), 3e-15))  # A scale of 1 would give zeros.
    assert_close(step(layer, 5, 1), np.full((3, 4), 1e-6))
    assert_close(step(layer, 5, 1), np.full((3, 4), 5))
    layer.eval()
    before = layer.fp8.amax_history_v1.clone()
    assert_close(step(layer, 100, 1), np.full((3, 4), 100))
    assert_equal(layer.fp8.amax_history_v1, before)


@EACH_RECIPE
def test_an_overflow_reaches_the_loss_scaler(device, recipe):
    layer = fp8.Linear(4, 4, bias_attr=False, recipe=recipe)
    for size in (1, 1, np.inf, 1):
        layer.weight.clear_gradient()
        step(layer, 1, size)
        assert np.isfinite(to_numpy(layer.weight.grad)).all() == (size == 1)


def test_training_resumes_with_the_same_bits(device, rng, tmp_path):
    first, second = (fp8.Linear(4, 4, recipe="delayed") for _ in range(2))
    step(first, 9, 9), step(first, 3, 3)
    paddle.save(first.state_dict(), str(tmp_path / "state"))
    assert second.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    x = normal(rng, 5, 4)
    assert_equal(first(x), second(x))
    assert not np.array_equal(to_numpy(first(x)), to_numpy(fp8.linear(x, first.weight, first.bias)))
    first.to(dtype="bfloat16")
    assert [t.dtype for t in first.state_dict().values()] == [paddle.bfloat16] * 2 + [
        paddle.float32
    ] * 2


@EACH_RECIPE
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("depth", [1, 2])
def test_recompute_repeats_each_forwards_decisions(device, rng, recipe, reentrant, depth):
    """Three micro-batches are in flight, one with FP8 off, and each uses the layer twice."""
    if depth == 2 and not reentrant:
        pytest.skip("Paddle cannot nest these")
    plain = fp8.Linear(16, 16, recipe=recipe)
    ours, batches = copy.deepcopy(plain), [rng.standard_normal((5, 16)) * 3**i for i in range(6)]

    def passes(layer, levels):
        def block(x, levels):
            if levels == 0:
                return layer(layer(x).tanh())
            options = {"use_reentrant": reentrant, "preserve_rng_state": False}
            return recompute(lambda x: block(x, levels - 1), x, **options)

        leaves, outputs = [Input(batch).tensor() for batch in batches], []
        for index, x in enumerate(leaves):
            with fp8.autocast(index != 4):
                outputs.append(block(x, levels))
            for y in outputs[-3:] if index % 3 == 2 else ():
                y.square().sum().backward()
        return [*outputs, *(x.grad for x in leaves), *layer.buffers()]

    for pair in zip(passes(ours, depth), passes(plain, 0), strict=True):
        assert_equal(*pair)
    assert_close(ours.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("by_context", [False, True])
def test_a_weight_is_cast_once_for_all_microbatches(device, rng, monkeypatch, by_context):
    layer, x, casts = fp8.Linear(8, 6), normal(rng, 3, 8), []

    def counted(tensor, *arguments, cast=state.cast, **options):
        casts.append(tensor is layer.weight)
        return cast(tensor, *arguments, **options)

    def run(is_first):
        with fp8.autocast(is_first_microbatch=is_first if by_context else None):
            y = layer(x, None if by_context else is_first)
        return y, *paddle.grad([y], [x, layer.weight])

    for module in (state, operator):
        monkeypatch.setattr(module, "cast", counted)
    for _ in range(2):
        casts.clear()
        kept = [run(is_first) for is_first in (True, False, False)]
        assert sum(casts) == 1
        for results in kept:
            for pair in zip(results, run(None), strict=True):
                assert_equal(*pair)
        run(True)
        layer.weight.set_value(layer.weight * 3 + 1)


@EACH_RECIPE
def test_the_backward_holds_a_byte_for_each_input(device, rng, recipe):
    layer, x = fp8.Linear(512, 16, recipe=recipe), normal(rng, 1024, 512)
    before = held_bytes()
    y = layer(x + 1)
    assert held_bytes() - before < 1.25 * 1024 * 512
    y.sum().backward()


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize("enabled", [False, True])
def test_compound_layers(device, rng, normalization, activation, enabled):
    options = {"normalization": normalization, "return_layernorm_output": True}
    options |= {"zero_centered_gamma": enabled} | ({"activation": activation} if activation else {})
    layer = (fp8.LayerNormMLP if activation else fp8.LayerNormLinear)(12, 20, 1e-3, **options)
    assert (to_numpy(layer.ln_weight) == 1 - enabled).all()
    for parameter in layer.parameters():
        parameter.set_value(normal(rng, *parameter.shape, size=0.5))
    x, linear = normal(rng, 2, 5, 12), fp8.linear if enabled else nn.functional.linear
    with fp8.autocast(enabled):
        y, normalized = layer(x)
    biases = [] if normalization == "RMSNorm" else [layer.ln_bias]
    norm = pk.layer_norm_ref if biases else pk.rms_norm_ref
    assert_close(normalized, norm(x, layer.ln_weight + float(enabled), *biases, 1e-3))
    if activation:
        sums = linear(normalized, layer.fc1_weight, layer.fc1_bias)
        hidden = nn.functional.gelu(sums) if activation == "gelu" else pk.swiglu(sums)
        expected = linear(hidden, layer.fc2_weight, layer.fc2_bias)
    else:
        expected = linear(normalized, layer.weight, layer.bias)
    assert_equal(y, expected)
    leaves = [x, *layer.parameters()]
    for pair in zip(
        *(paddle.grad([r], leaves, retain_graph=True) for r in (y, expected)), strict=True
    ):
        assert_equal(*pair)


@EACH_RECIPE
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("frozen", ["", "x", "x ln_weight ln_bias", "fc1_weight fc2_weight"])
def test_a_norm_within_the_cast(device, rng, recipe, normalization, frozen):
    """The twin returns the norm's result, and so runs it as a kernel of its own."""
    options = {"normalization": normalization, "activation": "swiglu", "recipe": recipe}
    fused, twin = (
        fp8.LayerNormMLP(136, 20, return_layernorm_output=flag, zero_centered_gamma=True, **options)
        for flag in (False, True)
    )
    for parameter in fused.parameters():
        parameter.set_value(normal(rng, *parameter.shape, size=0.2))
    twin.set_state_dict(fused.state_dict())
    x, dy, results = normal(rng, 3, 45, 136), normal(rng, 3, 45, 136).detach(), []
    for layer in (fused, twin):
        leaves = {"x": x, **dict(layer.named_parameters())}
        for name, leaf in leaves.items():
            leaf.stop_gradient = name in frozen.split()
        y = as_list(layer(x))[0]
        results.append(
            [y, *paddle.grad(y, [t for t in leaves.values() if not t.stop_gradient], dy)]
        )
    # A last place of the norm can move a value to the next FP8 number.
    for ours, expected in zip(*results, strict=True):
        assert np.linalg.norm(to_numpy(ours - expected)) <= 2e-3 * np.linalg.norm(
            to_numpy(expected)
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "block2d"])
@pytest.mark.parametrize("rows, layout", [(130, "first"), (136, "first"), (130, "last+gaps")])
@pytest.mark.parametrize("kind", ["rms", "layer", "gated"])
def test_the_bytes_after_a_prologue(device, rng, dtype, scaling, rows, layout, kind):
    x = Input(rng.standard_normal((rows, 272)) + 3, dtype, layout, frozen=True).tensor()
    weights = [Input(rng.standard_normal(272), dtype, frozen=True).tensor() for _ in range(2)]
    norm = Prologue(weights[0], weights[1] if kind == "layer" else None, 1e-3, 1.0)
    prologue, form = Prologue(is_gated=True) if kind == "gated" else norm, Form("e4m3", scaling)
    fused = cast(x, form, True, True, prologue=prologue)
    # The norm's own kernel would round to a half type before its weight too.
    wide = Prologue(*(t if t is None else t.astype("float32") for t in prologue[:2]), *prologue[2:])
    apart = cast(wide.applied(x.astype("float32")).astype(dtype), form, True, True)
    for ours, expected in zip(fused[:2], apart[:2], strict=True):
        assert_close(ours.inverse_scales, expected.inverse_scales, tolerance=TOLERANCE[dtype])
        assert np.mean(ours.data.numpy() != expected.data.numpy()) < 2e-3


@pytest.mark.parametrize("scaling", ["tensor", "block"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_centered", [False, True])
@pytest.mark.parametrize("shape", [(300, 1), (129, 5001), (3, 16384), (9, 16392), (2700, 4096)])
def test_the_statistics_of_a_norm_of_any_width(device, rng, scaling, dtype, is_centered, shape):
    drift = np.linspace(0, 4, shape[1]) + 50 * rng.standard_normal((shape[0], 1))
    x = Input(rng.standard_normal(shape) + drift, dtype, frozen=True)
    ones = Input(np.ones(shape[1]), dtype, frozen=True).tensor()
    norm = Prologue(ones, ones if is_centered else None, 1e-3)
    casts = cast(x.tensor(), Form("e4m3", scaling), True, True, prologue=norm)
    mean = x.values.mean(1, keepdims=True) * is_centered
    invvar = (np.square(x.values - mean).mean(1, keepdims=True) + 1e-3) ** -0.5
    assert_close(casts.statistics[1], invvar[:, 0])
    if is_centered:
        assert_close(casts.statistics[0], mean[:, 0])
    exact = (x.values - mean) * invvar + is_centered
    for values in (to_numpy(casts.plain.dequantize()), to_numpy(casts.transposed.dequantize()).T):
        assert (np.abs(values - exact) <= np.abs(exact) * (2**-4 + 2**-7) + 1e-3).all()


@EACH_RECIPE
@pytest.mark.parametrize("change", ["", "frozen", "mixed", "amp", "off"])
def test_projections_of_one_input_share_its_cast(device, rng, monkeypatch, recipe, change):
    """Each layer of the twin has a hook, and so runs by itself."""
    layers = nn.LayerDict(
        {n: nn.Linear(136, size) for n, size in zip("qkv", (40, 8, 9), strict=True)}
    )
    fp8.convert(layers, recipe)
    if change == "mixed":
        fp8.convert(layers, "blockwise" if recipe == "current" else "current", ["q", "v"])
    layers["q"].weight.stop_gradient = layers["k"].bias.stop_gradient = change == "frozen"
    twin, x, inputs_cast = copy.deepcopy(layers), normal(rng, 2, 70, 136), []
    for own, original in zip(twin.parameters(), layers.parameters(), strict=True):
        own.stop_gradient = original.stop_gradient
    for layer in twin.values():
        layer.register_forward_post_hook(lambda *_: None)

    def counted(tensor, *arguments, **options):
        inputs_cast.append(tensor is x)
        return cast(tensor, *arguments, **options)

    def passes(owner):
        inputs_cast.clear()
        with fp8.autocast(change != "off"), paddle.amp.auto_cast(change == "amp", dtype="bfloat16"):
            shared = share_input(x, owner, "qkv")
            ys = [shared.get(name, layer)(x) for name, layer in owner.items()]
        leaves = [t for t in (x, *owner.parameters()) if not t.stop_gradient]
        gradients = paddle.grad(ys, leaves, [y.detach() for y in ys])
        return sum(inputs_cast), [*ys, *gradients, *owner.buffers()]

    monkeypatch.setattr(operator, "cast", counted)
    for _ in range(3):
        (count, actual), (count_apart, expected) = passes(layers), passes(twin)
        is_shared = recipe != "delayed" and change != "mixed"
        assert (count, count_apart) == ((0, 0) if change == "off" else (1 if is_shared else 3, 3))
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


@EACH_MODEL
@EACH_RECIPE
@pytest.mark.parametrize("patches_first", [False, True])
def test_a_converted_model(cpu, rng, ids, family, recipe, patches_first):
    ours, plain = twins(family, rng)
    if patches_first:
        pk.patch(ours)
    parameters, converted = ours.parameters(), fp8.convert(ours, recipe)
    assert "moe" not in pk.patch(ours).left_alone or patches_first
    assert converted.layers and not any("lm_head" in name for name in converted.layers)
    assert [*map(id, parameters)] == [*map(id, ours.parameters())]
    expected = logits_of(plain, ids())
    with fp8.autocast(False):
        assert_close(logits_of(ours, ids()), expected, tolerance=2e-4)
    named, checked = dict(ours.named_sublayers()), set()

    def check(layer, inputs, y):
        """Without a history, delayed scaling is current scaling."""
        given = inputs[0], layer.weight, layer.bias, recipe.replace("delayed", "current")
        assert_close(y, fp8.linear_ref(*given))
        checked.add(layer)

    hooks = [named[name].register_forward_post_hook(check) for name in converted.layers]
    with_hooks = logits_of(ours, ids())
    assert len(checked) == len(hooks)
    for hook in hooks:
        hook.remove()
    assert_equal(logits_of(ours, ids()), with_hooks)  # So nothing bypasses them.
    losses = train(ours, ids(), 6, 0.01)
    assert losses[-1] < losses[0] and generate(ours, ids())[1].isfinite().all()


@EACH_RECIPE
def test_checkpoints_go_both_ways(cpu, rng, ids, recipe):
    (ours, plain), other = twins("llama", rng), twins("llama", rng)[0]
    converted = fp8.convert(ours, recipe)
    assert str(converted) == "14 layers in FP8"
    extra = ours.state_dict().keys() - plain.state_dict().keys()
    assert len(extra) == (28 if recipe == "delayed" else 0)
    assert other.set_state_dict(ours.state_dict())[0] == []
    assert_equal(logits_of(other, ids()), logits_of(plain, ids()))
    train(other, ids(), 1)
    assert set(ours.set_state_dict(other.state_dict())[0]) == extra
    with fp8.autocast(False):
        assert_equal(logits_of(ours, ids()), logits_of(other, ids()))
    assert fp8.convert(ours).layers == converted.layers
    assert ours.state_dict().keys() == plain.state_dict().keys()


@NEEDS_PADDLE_3
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_models_own_recompute(cpu, rng, ids, reentrant):
    models = twins("llama", rng, use_cache=False, recompute_use_reentrant=reentrant)
    models[0].llama.enable_recompute, models[0].llama.recompute_granularity = True, "full"
    for model in models:
        pk.patch(model, residual_norm=False)
        fp8.convert(model, "delayed")
    for model, shift in itertools.product(models, range(3)):
        logits_of(model, ids().roll(shift)).square().mean().backward()
    for pair in zip(*(model.buffers() for model in models), strict=True):
        assert_close(*pair)
    actual, expected = map(take_gradients, models)
    for name, gradient in expected.items():
        assert_close(actual[name], gradient, name, 2e-4)


@EACH_RECIPE
def test_export(cpu, rng, tmp_path, recipe):
    model, x = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4)), normal(rng, 3, 8)
    fp8.convert(model, recipe)
    model.eval()
    expected = model(x)
    graph = paddle.jit.to_static(model, [InputSpec([None, 8])], full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "model"))
    assert_equal(paddle.jit.load(str(tmp_path / "model"))(x), expected)


def test_bad_settings_change_nothing(cpu):
    model = nn.Sequential(nn.Linear(4, 4))
    for options, error, message in [
        ({"recipe": "mxfp8"}, ValueError, "recipe must be one of current, delayed, blockwise"),
        ({"history_length": 0}, ValueError, "history_length must be a positive integer"),
        ({"skip": "head"}, TypeError, "skip must be a list"),
    ]:
        with pytest.raises(error, match=f"fp8.convert: {message}"):
            fp8.convert(model, **options)
    assert type(model[0]) is nn.Linear
