"""Faults that any operator could have, tried on each of them."""

import re
from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_kernels as pk
from tests.cuda_graph import check_replay
from tests.operators import EACH_OPERATOR, KERNELS, OPERATORS, prepare, results_of, subsets
from tests.support import (
    TOLERANCE,
    Input,
    as_list,
    assert_equal,
    check,
    gradients,
    random_like,
    skip_without_gradient,
    tensors,
    to_numpy,
    trainable,
)


@pytest.mark.parametrize("name", ["fused_norm", "conv", "scan", "mamba"])
def test_every_subset_of_optional_inputs(device, rng, name):
    function, reference, make, optional = OPERATORS[name]
    for absent in subsets(optional):
        check(function, reference, make(rng, (2, 8, 12), "last") | dict.fromkeys(absent), rng)


@EACH_OPERATOR
def test_every_subset_of_frozen_inputs(device, rng, name):
    function, inputs, cotangents = prepare(name, rng, (1, 4, 6))
    expected = results_of(function, tensors(inputs), cotangents)
    names = list(trainable(tensors(inputs)))
    for frozen in subsets(names)[:-1]:
        arguments = tensors(inputs | {key: replace(inputs[key], frozen=True) for key in frozen})
        outputs = as_list(function(**arguments))
        for key, gradient in gradients(outputs, arguments, cotangents).items():
            assert_equal(gradient, expected[key], key)


@pytest.mark.parametrize("name", ["fused_norm", "conv", "scan", "rope"])
def test_only_the_second_output_is_used(device, rng, name):
    def state_of(function):
        return lambda **arguments: function(**arguments)[1]

    function, reference, make, _ = OPERATORS[name]
    inputs = make(rng, (2, 8, 2), "last")
    for unused in {"weight", "bias", "C", "D", "z", "gate"} & set(inputs):
        inputs[unused].frozen = True
    if name == "rope":
        inputs["x"].frozen = True
    check(state_of(function), state_of(reference), inputs, rng)


@EACH_OPERATOR
def test_without_gradients(device, rng, name):
    function, inputs, _ = prepare(name, rng)
    with paddle.no_grad():
        outputs = as_list(function(**tensors(inputs)))
    for output, expected in zip(outputs, as_list(function(**tensors(inputs))), strict=True):
        assert output.stop_gradient
        assert_equal(output, expected)


@EACH_OPERATOR
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(device, rng, name, reentrant):
    function, inputs, cotangents = prepare(name, rng)

    def recomputed(**arguments):
        names = list(trainable(arguments))

        def block(*leaves):
            return function(**arguments | dict(zip(names, leaves, strict=True)))

        leaves = trainable(arguments).values()
        return recompute(block, *leaves, use_reentrant=reentrant, preserve_rng_state=False)

    expected = results_of(function, tensors(inputs), cotangents)
    for key, result in results_of(recomputed, tensors(inputs), cotangents).items():
        assert_equal(result, expected[key], key)


@EACH_OPERATOR
@pytest.mark.parametrize("layout", ["first", "last"])
def test_repeated_backward_is_bit_identical(device, rng, name, layout):
    function, inputs, cotangents = prepare(name, rng, (3, 96, 600), layout)
    arguments = tensors(inputs)
    outputs = as_list(function(**arguments))
    first = gradients(outputs, arguments, cotangents, retain_graph=True)
    for _ in range(20):
        for key, again in gradients(outputs, arguments, cotangents, retain_graph=True).items():
            assert_equal(again, first[key], key)


@pytest.mark.parametrize("name", KERNELS)
def test_thread_count_changes_nothing(cpu, rng, name, monkeypatch):
    function, inputs, cotangents = prepare(name, rng, (3, 200, 600))
    runs = []
    for threads in ("1", "3"):
        monkeypatch.setenv("PADDLE_KERNELS_NUM_THREADS", threads)
        runs.append(results_of(function, tensors(inputs), cotangents))
    for key, result in runs[0].items():
        assert_equal(result, runs[1][key], key)


@pytest.mark.parametrize("name", KERNELS)
def test_gradient_shared_with_a_residual_branch(device, rng, name):
    def with_residual(function):
        return lambda **arguments: (
            next(iter(arguments.values())) + as_list(function(**arguments))[0]
        )

    function, reference, make, _ = OPERATORS[name]
    inputs = make(rng, (2, 8, 40), "first")
    if name == "rope":
        inputs["k"].frozen = True
    check(with_residual(function), with_residual(reference), inputs, rng)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(0, 8, 4096), (2, 0, 8), (2, 8, 0)], ids=str)
def test_empty_inputs(device, rng, name, shape):
    function, _, make, _ = OPERATORS[name]
    inputs = make(rng, shape, "first")
    arguments = tensors(inputs)
    out, *states = as_list(function(**arguments))
    assert out.shape[:3] == list(shape)
    if name in ("conv", "scan") and shape[2] == 0:
        assert_equal(states[0], arguments.get("initial_state", arguments.get("initial_states")))
    out.backward(random_like(out, rng).tensor())
    for key, leaf in trainable(arguments).items():
        if 0 not in leaf.shape:
            assert leaf.grad.shape == leaf.shape and not to_numpy(leaf.grad).any(), key


@pytest.mark.parametrize("name", KERNELS)
def test_nan_is_passed_on(device, rng, name):
    function, inputs, _ = prepare(name, rng)
    inputs["delta" if name == "scan" else "x"].values[1, 2, 3] = np.nan
    out = to_numpy(as_list(function(**tensors(inputs)))[0])
    assert np.isnan(out[1, 2, 3]).all() and np.isfinite(out[0]).all()


@pytest.mark.parametrize("name", KERNELS)
def test_side_stream(gpu, rng, name):
    function, inputs, cotangents = prepare(name, rng, (3, 96, 600))
    expected, arguments = results_of(function, tensors(inputs), cotangents), tensors(inputs)
    paddle.device.synchronize()
    stream = paddle.device.Stream()
    with paddle.device.stream_guard(stream):
        for key, result in results_of(function, arguments, cotangents).items():
            stream.synchronize()
            assert_equal(result, expected[key], key)


@pytest.mark.parametrize("name", KERNELS)
def test_cuda_graph_replays_both_passes_on_new_data(gpu, rng, name):
    function, _, make, _ = OPERATORS[name]
    check_replay(function, lambda: make(rng, (1, 64, 2000), "first"), rng)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["matmul", "cast"])
def test_amp(gpu, rng, name, level, dtype, source):
    """The activations have the dtype that AMP gives a matmul; O2 also casts the parameters."""
    if source == "matmul":
        skip_without_gradient("gpu", dtype)
    function, reference, make, _ = OPERATORS[name]
    inputs = make(rng, (2, 8, 40), "first")
    activations = {"x", "k", "gate", "u", "delta", "B", "C", "z"} & set(inputs)
    parameters = {"weight", "bias", "A", "D", "delta_bias"} & set(inputs)
    for key in activations | (parameters if level == "O2" else set()):
        rounded = replace(inputs[key], dtype=dtype)
        inputs[key] = rounded if level == "O2" else replace(rounded, dtype="float32")
    if "initial_states" in inputs:
        inputs["initial_states"].values = Input(inputs["initial_states"].values, dtype).values

    def through_matmul(x):
        identity = Input(np.eye(x.shape[-1]), frozen=True).tensor()
        return (x.flatten(0, -2) @ identity).reshape(x.shape)

    @paddle.amp.auto_cast(level=level, dtype=dtype)
    def with_amp(**arguments):
        matrix = Input(np.eye(8), frozen=True).tensor()
        half = paddle.matmul(matrix, matrix).dtype
        assert half == getattr(paddle, dtype)
        for key in activations:
            x = arguments[key]
            arguments[key] = through_matmul(x) if source == "matmul" else x.astype(half)
            assert arguments[key].dtype == half
        return function(**arguments)

    check(with_amp, reference, inputs, rng, 3 * TOLERANCE[dtype])


@pytest.mark.parametrize("name", KERNELS)
def test_device_follows_the_tensor(gpu, rng, name):
    function, inputs, _ = prepare(name, rng)
    on_gpu = tensors(inputs)
    paddle.set_device("cpu")
    assert all(out.place.is_gpu_place() for out in as_list(function(**on_gpu)))
    on_cpu = tensors(inputs)
    paddle.set_device("gpu")
    assert all(out.place.is_cpu_place() for out in as_list(function(**on_cpu)))
    if name == "causal_softmax":
        return
    second = list(inputs)[1]
    with pytest.raises(ValueError, match=r"must be on Place\(gpu:0\) like"):
        function(**on_gpu | {second: on_cpu[second]})


def test_models_names_are_ours():
    from mamba_ssm_paddle.ops import causal_conv1d_interface, selective_scan_interface
    from mamba_ssm_paddle.ops.triton import selective_state_update

    modules = (causal_conv1d_interface, selective_scan_interface, selective_state_update)
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert exported == {
        name: getattr(pk, name) for name in pk.__all__ if re.search("conv|selective|mamba", name)
    }
