"""Mamba-2's scan, its gated norm and its layer."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_kernels as pk
from mamba_ssm_paddle.modules.mamba2 import Mamba2
from mamba_ssm_paddle.ops.triton.layernorm_gated import rmsnorm_fn
from tests.comparison import check_case, exact_results
from tests.operators import BY_NAME, changed, cotangents_for, problem, results_of
from tests.support import (
    TOLERANCE,
    Input,
    assert_close,
    assert_equal,
    check,
    exact_tensors,
    held_bytes,
    on_cpu,
    tensors,
    to_numpy,
)

SCAN, MIXER = BY_NAME["mamba_chunk_scan_combined"], BY_NAME["mamba_split_conv1d_scan_combined"]


def test_the_reference_against_the_quadratic_form(cpu, rng):
    inputs = problem(SCAN, rng, (1, 8, 20)) | {"seq_idx": None, "initial_states": None}
    x, dt, A, B, C, D, z, bias = (inputs[n].values for n in "x dt A B C D z dt_bias".split())  # noqa: SIM905
    delta = np.logaddexp(0, dt[0] + bias)
    exponents = np.cumsum(delta * A, 0)
    decays = np.exp(exponents[:, None] - exponents) * np.tri(20)[..., None]
    weights = np.einsum("tgn,sgn->tsg", C[0], B[0]).repeat(2, 2) * decays * delta
    y = (np.einsum("tsh,shp->thp", weights, x[0]) + D[:, None] * x[0]) * z / (1 + np.exp(-z))
    assert_close(SCAN.reference(**tensors(inputs))[0], y)


def test_more_heads_in_a_group_than_partial_sums(product_kernel, rng):
    inputs = problem(SCAN, rng, (2, 4, 70))
    for name, axis in [*dict.fromkeys(("x", "dt", "z"), 2).items(), ("initial_states", 1)]:
        inputs |= changed(inputs, [name], values=inputs[name].values.repeat(10, axis))
    for name in ("A", "D", "dt_bias"):
        inputs |= changed(inputs, [name], values=rng.uniform(-2, 0, 40))
    check_case(SCAN, inputs, rng)


@pytest.mark.parametrize("rate", [-60, -1e4, -1e30])
def test_strong_decay(product_kernel, rng, rate):
    rates = np.array([rate, -1, rate, -1])
    inputs = changed(problem(SCAN, rng, (2, 8, 70)), ["A"], values=rates, dtype="float32")
    check_case(SCAN, inputs, rng)


@pytest.mark.parametrize("size, states", [(64, 128), (80, 16), (128, 256), (65, 129)])
def test_large_heads_and_states(product_kernel, rng, size, states):
    inputs = problem(SCAN, rng, (1, 4 * size, 140), "first") | {"seq_idx": None}
    inputs = changed(inputs, ["A"], values=-rng.uniform(0, 0.1, 4))
    inputs = changed(inputs, ["initial_states"], values=rng.standard_normal((1, 4, size, states)))
    for name in "BC":
        inputs = changed(inputs, [name], values=rng.normal(0, states**-0.5, (1, 140, 2, states)))
    check_case(SCAN, inputs, rng)


def test_chunk_size_changes_no_bit(product_kernel, rng):
    inputs = problem(SCAN, rng)
    cotangents = cotangents_for(SCAN, inputs, rng)
    runs = [results_of(SCAN, inputs | {"chunk_size": size}, cotangents) for size in (1, 256)]
    for key, result in runs[0].items():
        assert_equal(result, runs[1][key], key)


def packed(given):
    flags = {"dt_softplus": True, "return_final_states": True, "return_varlen_states": True}
    return pk.mamba_chunk_scan_combined(**given, chunk_size=256, **flags)


@pytest.mark.parametrize("in_graph", [False, True])
def test_packed_sequences_are_as_if_alone(cpu, rng, in_graph):
    inputs, bounds = problem(SCAN, rng, (1, 8, 90)), [0, 40, 40, 41, 90]
    arguments = tensors(inputs) | {"return_varlen_states": True}
    arguments["seq_idx"] = paddle.to_tensor(np.repeat(range(4), np.diff(bounds))[None])
    arguments["cu_seqlens"] = paddle.to_tensor(bounds)
    given = {n: t for n, t in arguments.items() if isinstance(t, paddle.Tensor)}
    function = paddle.jit.to_static(packed, full_graph=True) if in_graph else packed
    y, last, each = function(given)
    assert each.shape[0] == 4 and each.stop_gradient and not to_numpy(each[1]).any()
    assert_equal(each[3:], last)
    for index in (0, 2, 3):
        steps = slice(*bounds[index : index + 2])
        own = tensors(inputs) | {n: given[n][:, steps] for n in ("x", "dt", "B", "C", "z")}
        own |= {"seq_idx": None} | ({"initial_states": None} if index else {})
        alone, state = pk.mamba_chunk_scan_combined(**own)
        assert_equal(y[:, steps], alone)
        assert_equal(each[index : index + 1], state)
    assert_close(each, SCAN.reference(**arguments)[2])


def test_each_sequences_last_state(product_kernel, rng):
    bounds = [0, 40, 40, 41, 128, 200]
    inputs = problem(SCAN, rng, (1, 8, 200)) | {"return_varlen_states": True}
    inputs["seq_idx"] = Input(np.repeat(range(5), np.diff(bounds))[None], "int32", frozen=True)
    inputs["cu_seqlens"] = Input(np.array(bounds), "int32", frozen=True)
    check_case(replace(SCAN, constant_outputs=(2,)), inputs, rng)
    with on_cpu():
        exact = SCAN.reference(**exact_tensors(inputs))[2]
    assert_close(SCAN.function(**tensors(inputs))[2], exact, tolerance=TOLERANCE[inputs["x"].dtype])


@pytest.mark.parametrize("size, states", [(8, 8), (72, 136)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["x", "dt", "B", "C", "z", "initial_states", "dy"])
def test_what_a_nan_does_not_reach_is_right(product_kernel, rng, name, poison, size, states):
    bounds = [0, 30, 70, 100, 140]
    inputs = problem(SCAN, rng, (1, 4 * size, 140), "first") | {"return_varlen_states": True}
    inputs = changed(inputs, ["initial_states"], values=rng.standard_normal((1, 4, size, states)))
    for selection in "BC":
        values = rng.normal(0, states**-0.5, (1, 140, 2, states))
        inputs = changed(inputs, [selection], values=values)
    inputs["seq_idx"] = Input(np.repeat(range(4), np.diff(bounds))[None], "int32", frozen=True)
    inputs["cu_seqlens"] = Input(np.array(bounds), "int32", frozen=True)
    case = replace(SCAN, constant_outputs=(2,))
    cotangents = cotangents_for(case, inputs, rng)
    values = (cotangents[0] if name == "dy" else inputs[name]).values
    values[(0, 1 if name == "initial_states" else 70, 1, 1)[: values.ndim]] = poison
    expected = exact_results(case, inputs, cotangents)
    assert not all(np.isfinite(exact).all() for exact in expected.values())
    for key, result in results_of(case, inputs, cotangents).items():
        is_finite = np.isfinite(expected[key])
        ours, exact = to_numpy(result)[is_finite], expected[key][is_finite]
        error, bound = (
            np.linalg.norm(ours - exact),
            TOLERANCE[inputs["x"].dtype] * case.roundings / 2,
        )
        assert error <= bound * np.linalg.norm(exact), key


def test_an_fp16_state_that_overflows_leaves_the_next_sequence_alone(product_kernel, rng):
    inputs = problem(SCAN, rng, (1, 8, 140)) | {"initial_states": None}
    inputs = changed(inputs, ["x", "B", "C", "z"], dtype="float16")
    inputs["seq_idx"] = Input(np.repeat(range(2), 70)[None], "int32", frozen=True)
    inputs["x"].values[:, :70] = inputs["B"].values[:, :70] = 2048
    with on_cpu():
        exact = to_numpy(SCAN.reference(**exact_tensors(inputs))[0])
    assert_close(SCAN.function(**tensors(inputs))[0][:, 70:], exact[:, 70:])


def test_bounds_out_of_order_give_nan_on_the_gpu(gpu, rng):
    arguments = tensors(problem(SCAN, rng, (1, 8, 10))) | {"return_varlen_states": True}
    each = to_numpy(SCAN.function(**arguments, cu_seqlens=paddle.to_tensor([0, 6, 5, 11]))[2])
    assert np.isfinite(each[0]).all() and np.isnan(each[1:]).all()


def test_bad_arguments(cpu, rng):
    scan, mixer = (tensors(problem(case, rng, (1, 8, 10))) for case in (SCAN, MIXER))
    varlen = {"return_varlen_states": True}
    for changes, message in [
        (varlen, "needs cu_seqlens"),
        (varlen | {"cu_seqlens": paddle.to_tensor([0, 6, 5])}, r"cu_seqlens\[2\] must be from 6"),
        (varlen | {"cu_seqlens": paddle.to_tensor([0, 11])}, "must be from 0 to 10, got 11"),
        ({"dt_limit": (1, 0)}, "dt_limit must be in order"),
        ({"B": paddle.ones([1, 10, 3, 8])}, "3 groups must divide the 4 heads"),
    ]:
        with pytest.raises(ValueError, match=message):
            SCAN.function(**scan | changes)
    for changes, message in [
        ({"headdim": None}, "D must have 2 axes, or 1 with headdim"),
        ({"ngroups": 3}, "ngroups must divide the 4 heads"),
        ({"zxbcdt": mixer["zxbcdt"][..., 1:]}, "must fit 4 heads of 2 in 2 groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            MIXER.function(**mixer | changes)
    with pytest.raises(ValueError, match="multiple of headdim"):
        Mamba2(10, headdim=8)


def test_the_backward_holds_only_the_inputs(device, rng):
    arguments = tensors(problem(SCAN, rng, (2, 64, 512), dtype="float16"))
    before = held_bytes()
    y, _ = SCAN.function(**arguments)
    assert held_bytes() - before < 1.2 * 2 * y.size


def test_fp32_on_the_gpu_needs_amp(gpu, rng):
    arguments = tensors(problem(SCAN, rng, dtype="float32"))
    with pytest.raises(ValueError, match="use half precision or AMP"):
        SCAN.function(**arguments)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        y, _ = SCAN.function(**arguments)
    assert_equal(y, SCAN.function(**arguments | {"x": arguments["x"].astype("bfloat16")})[0])


@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")], ids=str)
def test_rmsnorm_fn(device, rng, norm_before_gate, dtypes):
    def reference(x, weight, bias, z):
        gate = z * paddle.nn.functional.sigmoid(z)
        groups = (x if norm_before_gate else x * gate).reshape([5, 3, 8])
        y = (groups / (groups.square().mean(-1, keepdim=True) + 0.1).sqrt()).reshape([5, 24])
        return (y * weight + bias) * gate if norm_before_gate else y * weight + bias

    inputs = {name: Input(rng.standard_normal((5, 24)), dtypes[0]) for name in ("x", "z")}
    inputs |= {name: Input(rng.standard_normal(24), dtypes[1]) for name in ("weight", "bias")}
    options = {"eps": 0.1, "group_size": 8, "norm_before_gate": norm_before_gate}
    (y,) = check(lambda **given: rmsnorm_fn(**given, **options), reference, inputs, rng)
    assert y.dtype == getattr(paddle, dtypes[0])


def test_the_layer_against_transformers(cpu):
    """The fixture is from saved/make_mamba2.py."""
    arrays = np.load(Path(__file__).with_name("saved") / "mamba2-transformers.npz")
    layer = Mamba2(16, 6, headdim=8, dt_limit=(0.05, 1.0), bias=True)
    names = {name for name in arrays if f"d{name}" in arrays} - {"u", "y"}

    def stored(key):
        return arrays[key].T if key.endswith("proj.weight") else arrays[key]

    assert layer.set_state_dict({name: stored(name) for name in names}) == ([], [])
    u = paddle.to_tensor(arrays["u"], stop_gradient=False)
    y = layer(u)
    y.backward(paddle.to_tensor(arrays["dy"]))
    assert_close(y, arrays["y"])
    for name, leaf in [("u", u), *layer.named_parameters()]:
        assert_close(leaf.grad, stored(f"d{name}"), name)


FORMS = [
    {},
    {"ngroups": 2, "D_has_hdim": True, "norm_before_gate": True, "dt_limit": (0.3, 0.8)},
    {"rmsnorm": False, "d_ssm": 16, "conv_bias": False, "bias": True, "d_conv": 1},
]


def random_layer(rng, form):
    layer = Mamba2(12, 5, headdim=4, **form)
    for parameter in layer.parameters():
        parameter.set_value(rng.normal(0, 0.4, parameter.shape).astype("float32"))
    return layer, Input(rng.standard_normal((2, 45, 12))).tensor()


@pytest.mark.parametrize("form", FORMS)
def test_decoding_equals_the_full_forward(cpu, rng, monkeypatch, form):
    (layer, u), updates, update = random_layer(rng, form), [], pk.selective_state_update
    monkeypatch.setattr(
        pk, "selective_state_update", lambda *a, **k: updates.append(1) or update(*a, **k)
    )
    states, bounds = layer.allocate_inference_cache(2), [0, 1, 35, 36, 37, 39, 40, 45]
    with paddle.no_grad():
        parts = [layer(u[:, a:b], states=states) for a, b in itertools.pairwise(bounds)]
    assert_close(paddle.concat(parts, 1), layer(u))
    assert len(updates) == 4


@pytest.mark.parametrize("form", FORMS)
def test_the_layer_is_the_combined_function(cpu, rng, form):
    layer, u = random_layer(rng, form)
    seq_idx = paddle.to_tensor((rng.random((2, 45)) < 0.1).cumsum(1))
    expected = pk.mamba_split_conv1d_scan_combined_ref(
        *(layer.in_proj(u), layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.dt_bias),
        *(-layer.A_log.exp(), layer.D.reshape([-1, 4]) if "D_has_hdim" in form else layer.D, 256),
        seq_idx=seq_idx,
        dt_limit=layer.dt_limit,
        rmsnorm_weight=layer.norm and layer.norm.weight,
        rmsnorm_eps=1e-5,
        headdim=4,
        ngroups=form.get("ngroups", 1),
        norm_before_gate="norm_before_gate" in form,
    )
    results = layer(u, seq_idx), layer.out_proj(expected)
    assert_close(*results)
    leaves = [u, *layer.parameters()]
    for pair in zip(*(paddle.grad([y.square().sum()], leaves) for y in results), strict=True):
        assert_close(*pair, tolerance=1e-4)


def test_decoding_equals_the_full_forward_under_amp(gpu, rng):
    layer, u = random_layer(rng, {})
    states = layer.allocate_inference_cache(2)
    with paddle.no_grad(), paddle.amp.auto_cast(dtype="float16"):
        parts = [layer(u[:, a:b], states=states) for a, b in [(0, 30), (30, 31), (31, 45)]]
        expected = layer(u)
    assert_close(paddle.concat(parts, 1), expected, tolerance=MIXER.roundings * 2**-11)


def test_a_step_with_gradients_goes_on_from_the_states(cpu, rng):
    layer, u = random_layer(rng, {})
    states, last = layer.allocate_inference_cache(2), u[:, -1:].detach()
    with paddle.no_grad():
        layer(u[:, :-1], states=states)
    last.stop_gradient = False
    (gradient,) = paddle.grad([layer(last, states=states).sum()], [last])
    assert_close(gradient, paddle.grad([layer(u)[:, -1].sum()], [u])[0][:, -1:])


def test_initial_values_and_export(cpu, rng, tmp_path):
    layer = Mamba2(64, 4, headdim=1)
    delta, rates = np.logaddexp(0, to_numpy(layer.dt_bias)), np.exp(to_numpy(layer.A_log))
    assert 0.00099 < delta.min() < 0.002 and 0.05 < delta.max() < 0.101
    assert 1 <= rates.min() < 3 and 14 < rates.max() <= 16.001
    layer.eval()
    u = Input(rng.standard_normal((2, 9, 64))).tensor()
    expected = layer(u)
    graph = paddle.jit.to_static(layer, [InputSpec([None, None, 64])], full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "model"))
    assert_close(paddle.jit.load(str(tmp_path / "model"))(u), expected)
