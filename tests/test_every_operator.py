"""Shapes, layouts, devices and modes that any operator could get wrong, tried on each of them."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels.cases.case import Role
from tests.comparison import check_case, compare
from tests.cuda_graph import check_replay
from tests.operators import (
    EACH_CASE,
    EACH_DIFFERENTIABLE,
    EACH_KERNEL,
    changed,
    cotangents_for,
    each,
    names,
    problem,
    results_of,
    tracked,
    trained,
    without_constants,
)
from tests.support import (
    Input,
    as_list,
    assert_close,
    assert_equal,
    peak_bytes,
    tensors,
    to_numpy,
)


@EACH_DIFFERENTIABLE
def test_every_subset_of_optional_inputs(device, rng, case):
    inputs = problem(case, rng, (2, 8, 12))
    optional = names(inputs, lambda value: value.optional)
    for size in range(len(optional) + 1):
        for absent in combinations(optional, size):
            check_case(case, inputs | dict.fromkeys(absent), rng)


@EACH_CASE
@pytest.mark.parametrize("layout", ["first+upended", "last+reversed"])
def test_negative_strides(device, rng, case, layout):
    inputs = problem(case, rng, (2, 8, 12))
    for name in names(inputs):
        inputs[name].layout = layout if inputs[name].values.ndim > 1 else "first+reversed"
    compare(case, inputs, rng, lambda cotangent: replace(cotangent, layout=layout))


@EACH_DIFFERENTIABLE
def test_gradient_reaches_the_base_of_a_reversed_view(device, rng, case):
    inputs = problem(case, rng, (2, 8, 12), "first")
    name, cotangents = trained(inputs)[0], cotangents_for(case, inputs, rng)
    expected = results_of(case, inputs, cotangents)[f"gradient of {name}"]
    arguments = tensors(changed(inputs, [name], values=inputs[name].values[::-1]))
    outputs = tracked(case, case.function(**arguments | {name: arguments[name][::-1]}))
    paddle.autograd.backward(outputs, [cotangent.tensor() for cotangent in cotangents])
    assert_close(arguments[name].grad, to_numpy(expected)[::-1])


@each(lambda case: case.differentiable and not case.uses_paddles_kernels)
def test_views_and_their_gradients_are_not_copied(device, rng, case):
    """Halves of a wider tensor, as of xz or a fused QKV, and gradients that are halves too."""
    inputs, peaks = problem(case, rng, (4, 128, 128), "first"), []
    cotangents = cotangents_for(case, inputs, rng)
    for layout in ("first", "first+half"):
        large = names(inputs, lambda value: value.role is Role.ACTIVATION)
        arguments = tensors(changed(inputs, large, layout=layout))
        given = [replace(cotangent, layout=layout).tensor() for cotangent in cotangents]
        with peak_bytes() as forward:
            outputs = tracked(case, case.function(**arguments))
        for output, gradient in zip(outputs, given, strict=True):
            output.register_hook(lambda _, gradient=gradient: gradient)
        seeds = [cotangent.tensor() for cotangent in cotangents]
        with peak_bytes() as backward:
            paddle.grad(outputs, [arguments[large[0]]], seeds)
        peaks.append(np.array([forward.value, backward.value]))
    assert (peaks[0] > 0).all() and (peaks[1] - peaks[0] < inputs[large[0]].values.size).all()


@EACH_KERNEL
def test_thread_count_changes_nothing(cpu, rng, case, monkeypatch):
    inputs, runs = problem(case, rng, (3, 200, 300)), []
    cotangents = cotangents_for(case, inputs, rng)
    for threads in ("1", "3"):
        monkeypatch.setenv("PADDLE_KERNELS_NUM_THREADS", threads)
        runs.append(results_of(case, inputs, cotangents))
    for key, result in runs[0].items():
        assert_equal(result, runs[1][key], key)


@EACH_KERNEL
@pytest.mark.parametrize("shape", [(0, 8, 4096), (2, 0, 8), (2, 8, 0)], ids=str)
def test_empty_inputs(device, rng, case, shape):
    inputs = problem(case, rng, shape, "first")
    arguments = tensors(inputs)
    out = as_list(case.function(**arguments))[0]
    assert out.shape == next(iter(arguments.values())).shape[: out.ndim]
    if trained(inputs):
        out.backward(cotangents_for(case, inputs, rng)[0].tensor())
    for name in trained(inputs):
        leaf = arguments[name]
        if 0 not in leaf.shape:
            assert leaf.grad.shape == leaf.shape and not to_numpy(leaf.grad).any(), name


@EACH_KERNEL
def test_side_stream(gpu, rng, case, deterministic):
    inputs = problem(case, rng, (3, 96, 600))
    cotangents = [cotangent.tensor() for cotangent in cotangents_for(case, inputs, rng)]
    expected, arguments = results_of(case, inputs, cotangents), tensors(inputs)
    paddle.device.synchronize()
    stream = paddle.device.Stream()
    with paddle.device.stream_guard(stream):
        for key, result in results_of(case, inputs, cotangents, arguments=arguments).items():
            stream.synchronize()
            assert_equal(result, expected[key], key)


@EACH_KERNEL
def test_cuda_graph_replays_both_passes_on_new_data(gpu, rng, case, deterministic):
    function = without_constants(case, case.function)
    check_replay(function, lambda: problem(case, rng, (1, 64, 2000), "first"), rng)


@each(lambda case: case.differentiable and not case.uses_paddles_kernels)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["matmul", "cast"])
def test_amp(gpu, rng, case, level, dtype, source):
    """The activations have the dtype that AMP gives a matmul; O2 also casts the parameters."""
    inputs = problem(case, rng, layout="first")
    activations = names(inputs, lambda value: value.role is Role.ACTIVATION)
    parameters = names(inputs, lambda value: value.role is Role.PARAMETER)
    for key in activations + (parameters if level == "O2" else []):
        rounded = replace(inputs[key], dtype=dtype)
        inputs[key] = rounded if level == "O2" else replace(rounded, dtype="float32")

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
        outputs = tracked(case, case.function(**arguments))
        with paddle.amp.auto_cast(enable=False):
            for pair in zip(outputs, tracked(case, case.function(**arguments)), strict=True):
                assert pair[0].dtype == pair[1].dtype
        return outputs

    reference = without_constants(case, case.reference)
    under_amp = replace(case, function=with_amp, reference=reference, constant_outputs=())
    compare(under_amp, inputs, rng, via=dtype)


@EACH_KERNEL
def test_device_follows_the_tensor(gpu, rng, case):
    inputs = problem(case, rng)
    on_gpu = tensors(inputs)
    paddle.set_device("cpu")
    assert all(out.place.is_gpu_place() for out in as_list(case.function(**on_gpu)))
    on_cpu = tensors(inputs)
    paddle.set_device("gpu")
    assert all(out.place.is_cpu_place() for out in as_list(case.function(**on_cpu)))
    for name in names(inputs)[1:]:
        with pytest.raises(ValueError, match=r"must be on Place\(\S+\) like"):
            case.function(**on_gpu | {name: on_cpu[name]})


def test_models_names_are_ours():
    from mamba_ssm_paddle import mamba_inner_fn, selective_scan_fn
    from mamba_ssm_paddle.ops import causal_conv1d_interface, selective_scan_interface
    from mamba_ssm_paddle.ops.triton import selective_state_update, ssd_combined

    assert (mamba_inner_fn, selective_scan_fn) == (pk.mamba_inner_fn, pk.selective_scan_fn)
    modules = (
        causal_conv1d_interface,
        selective_scan_interface,
        selective_state_update,
        ssd_combined,
    )
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert set(exported) == {name for name in pk.__all__ if re.search("conv|selective|mamba", name)}
    for name, function in exported.items():  # Some are wrapped in a guard for PaddleNLP's mixers.
        assert getattr(pk, name) in (function, getattr(function, "__wrapped__", None))
