"""Each differentiable function in a static graph, against its own eager results."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from paddle_kernels import conv, scan
from tests import cases
from tests.operators import EACH_OPERATOR, OPERATORS, results_of
from tests.support import Input, as_list, assert_close, assert_equal, random_like, tensors

SHAPES = [(2, 8, 12), (3, 8, 5)]


class Call(paddle.nn.Layer):
    """Takes the tensors among a function's arguments, in order."""

    def __init__(self, function, inputs):
        super().__init__()
        self.function = function
        self.names = [key for key, value in inputs.items() if isinstance(value, Input)]
        self.constants = {key: value for key, value in inputs.items() if key not in self.names}

    def forward(self, values):
        return self.call(values)

    @paddle.jit.not_to_static
    def call(self, values):
        return self.function(**dict(zip(self.names, values, strict=True)), **self.constants)


def traced(function, examples):
    """The sizes in which the examples differ are left open."""
    layer, specs = Call(function, examples[0]), []
    for name in layer.names:
        given = examples[0][name]
        sizes = zip(*(example[name].values.shape for example in examples), strict=True)
        shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
        specs.append(InputSpec(shape, given.dtype, name, given.tensor().stop_gradient))
    return paddle.jit.to_static(layer, input_spec=[specs], full_graph=True)


def compare(function, examples, rng, graph=None):
    graph = graph or traced(function, examples)
    names = Call(function, examples[0]).names
    for inputs in examples:
        outputs = as_list(function(**tensors(inputs)))
        cotangents = [random_like(output, rng).tensor() for output in outputs]
        expected = results_of(function, tensors(inputs), cotangents)
        actual = results_of(lambda **a: graph([*map(a.get, names)]), tensors(inputs), cotangents)
        for key, result in expected.items():
            assert actual[key].dtype == result.dtype, key
            assert_close(actual[key], result, key)
    return graph


def examples_of(name, rng):
    # A norm's width is that of its weights, which a layer knows.
    shapes = [(*shape[::2], 8) for shape in SHAPES] if "norm" in name else SHAPES
    return [OPERATORS[name][2](rng, shape, "first") for shape in shapes]


@EACH_OPERATOR
def test_dynamic_shapes_then_saving(cpu, rng, name, tmp_path):
    function, examples = OPERATORS[name][0], examples_of(name, rng)
    paddle.jit.save(compare(function, examples, rng), str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    for inputs in examples:
        arguments = tensors(inputs)
        outputs = loaded(*map(arguments.get, Call(function, inputs).names))
        for pair in zip(as_list(outputs), as_list(function(**arguments)), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("name", ["conv", "scan", "mamba"])
def test_absent_and_frozen_inputs(cpu, rng, name):
    function, _, _, optional = OPERATORS[name]
    for absent in [optional, optional[::2], optional[1::2]]:
        examples = [inputs | dict.fromkeys(absent) for inputs in examples_of(name, rng)]
        for inputs, shape in zip(examples, SHAPES, strict=True):
            second = list(inputs)[1]
            inputs[second] = replace(inputs[second], frozen=True)
            if "initial_states" in absent or name != "conv":
                inputs["seq_idx"] = cases.sequence_ids(rng, shape[0], shape[2])
                inputs |= {key: False for key in inputs if key.startswith("return_")}
        compare(function, examples, rng)


@pytest.mark.parametrize("name", ["conv", "scan"])
def test_an_output_is_not_used(cpu, rng, name):
    for index in (0, 1):
        examples = examples_of(name, rng)
        compare(lambda i=index, **a: OPERATORS[name][0](**a)[i], examples, rng)


@pytest.mark.parametrize(
    "name, make",
    [
        (
            "scan",
            lambda rng, shape: cases.scan(rng, shape, "bfloat16", groups=2) | {"reverse": True},
        ),
        ("scan", lambda rng, shape: cases.scan(rng, shape, is_complex=True)),
        ("conv", lambda rng, shape: cases.conv(rng, shape, "float16", weight_dtype="float32")),
        ("mamba", lambda rng, shape: cases.mamba(rng, shape, paddle_linear=False, is_complex=True)),
        (
            "mamba",
            lambda rng, shape: (
                cases.mamba(rng, shape)
                | {
                    key: cases.numbers(rng, 8)
                    for key in ("B_proj_bias", "b_rms_weight", "dt_rms_weight")
                }
                | {"C": cases.numbers(rng, (8, 8))}
            ),
        ),
    ],
)
def test_options(cpu, rng, name, make):
    compare(OPERATORS[name][0], [make(rng, shape) for shape in SHAPES], rng)


@EACH_OPERATOR
@pytest.mark.skipif(paddle.__version__ < "3", reason="the default of Paddle 3")
def test_graphs_with_breaks(cpu, rng, name):
    function, examples = OPERATORS[name][0], examples_of(name, rng)
    graph = paddle.jit.to_static(Call(function, examples[0]), full_graph=False)
    compare(function, examples, rng, graph)


def test_saved_mixer_loads_in_another_process(cpu, rng, tmp_path):
    function, examples = OPERATORS["mamba"][0], examples_of("mamba", rng)
    paddle.jit.save(traced(function, examples), str(tmp_path / "model"))
    arguments = tensors(examples[0])
    values = [arguments[name].numpy() for name in Call(function, examples[0]).names]
    np.savez(tmp_path / "data", function(**arguments).numpy(), *values)
    program = """
import causal_conv1d_cuda_pd, selective_scan_cuda_pd, numpy, paddle
paddle.set_device("cpu")
expected, *values = numpy.load("data.npz").values()
actual = paddle.jit.load("./model")(*map(paddle.to_tensor, values)).numpy()
assert numpy.allclose(actual, expected, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["conv", "scan"])
def test_graph_operators_on_each_device(device, rng, name):
    """Called eagerly, for the builds of Paddle whose graphs cannot run on this GPU."""

    def registered(**a):
        if name == "conv":
            given = (a["x"], a["weight"], a["bias"], a["initial_states"], None)
            return conv._in_graph(*given, True, True)
        names = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state", "seq_idx")
        given = [*map(a.get, names)]
        return scan._in_graph(given, True, False, True)[:2]

    function, _, make, _ = OPERATORS[name]
    inputs = make(rng, (2, 8, 300), "first")
    cotangents = [random_like(y, rng).tensor() for y in function(**tensors(inputs))]
    actual = results_of(registered, tensors(inputs), cotangents)
    for key, result in results_of(function, tensors(inputs), cotangents).items():
        assert_equal(actual[key], result, key)
