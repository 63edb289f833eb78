"""Each differentiable function in a static graph, against its own eager results."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from paddle_kernels._runtime.operator import KernelOperator
from tests import cases
from tests.operators import (
    BY_NAME,
    EACH_DIFFERENTIABLE,
    changed,
    cotangents_for,
    each,
    floats,
    has_state,
    names,
    problem,
    results_of,
    tracked,
    trained,
)
from tests.support import Input, as_list, assert_close, assert_equal, tensors

SHAPES = [(2, 8, 12), (3, 8, 5)]
EACH_IN_GRAPHS = each(lambda case: not has_state(case))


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


def compare(case, examples, rng, graph=None):
    graph = graph or traced(case.function, examples)
    if not trained(examples[0]):
        graph.eval()  # Paddle 2.6 would otherwise look for the operator's gradient.
    for inputs in examples:
        cotangents, given = cotangents_for(case, inputs, rng), names(inputs)
        expected = results_of(case, inputs, cotangents)
        actual = results_of(
            case, inputs, cotangents, lambda given=given, **a: graph([*map(a.get, given)])
        )
        for key, result in expected.items():
            assert actual[key].dtype == result.dtype, key
            assert_close(actual[key], result, key)
    return graph


def examples_of(case, rng, variant=0):
    return [problem(case, rng, shape, "first", variant=variant) for shape in SHAPES]


@EACH_IN_GRAPHS
@pytest.mark.parametrize("variant", [0, 1, 2])
def test_dynamic_shapes_then_saving(cpu, rng, case, variant, tmp_path):
    examples = examples_of(case, rng, variant)
    paddle.jit.save(compare(case, examples, rng), str(tmp_path / "model"))
    loaded = paddle.jit.load(str(tmp_path / "model"))
    if not case.differentiable:
        loaded.eval()
    for inputs in examples:
        arguments = tensors(inputs)
        outputs = loaded(*map(arguments.get, names(inputs)))
        for pair in zip(as_list(outputs), as_list(case.function(**arguments)), strict=True):
            assert_close(*pair)


@EACH_DIFFERENTIABLE
def test_absent_and_frozen_inputs(cpu, rng, case):
    whole = examples_of(case, rng)
    optional = names(whole[0], lambda value: value.optional)
    for absent in {(*optional,), (*optional[::2],), (*optional[1::2],)}:
        examples = [inputs | dict.fromkeys(absent) for inputs in whole]
        compare(case, [changed(x, trained(x)[1:2], frozen=True) for x in examples], rng)


@EACH_DIFFERENTIABLE
def test_an_output_is_not_used(cpu, rng, case):
    examples = examples_of(case, rng)
    for index in range(len(cotangents_for(case, examples[0], rng))):

        def one_output(index=index, **arguments):
            outputs = tracked(case, case.function(**arguments))
            return outputs[index] + 0 * sum(arguments[n].sum() for n in trained(examples[0]))

        compare(replace(case, function=one_output, constant_outputs=()), examples, rng)


@each(lambda case: case.constant_outputs)
def test_statistics_are_not_differentiable(cpu, rng, case):
    def scaled_by_statistics(**arguments):
        outputs = case.function(**arguments)
        return outputs[0] * sum(outputs[index].mean() for index in case.constant_outputs)

    scaled = replace(case, function=scaled_by_statistics, constant_outputs=())
    compare(scaled, examples_of(case, rng), rng)


@EACH_DIFFERENTIABLE
def test_gradient_of_a_constant(cpu, rng, case):
    examples = examples_of(case, rng)
    for name in set(floats(examples[0])) - set(trained(examples[0])):
        compare(case, [changed(inputs, [name], frozen=False) for inputs in examples], rng)


@EACH_DIFFERENTIABLE
def test_gradient_penalty_is_refused(cpu, rng, case):
    examples = examples_of(case, rng)[:1]

    def penalised(**arguments):
        leaf, y = arguments[trained(examples[0])[0]], as_list(case.function(**arguments))[0]
        (gradient,) = paddle.static.gradients([(y * y).sum()], [leaf])
        return (gradient * gradient).sum() + leaf.sum()

    # The last two are of Paddle's own operators, which some of ours have around them in a graph.
    refusals = "have no second derivative|doesn't support triple grad|has no grad op|GradOpMaker"
    with pytest.raises(Exception, match=refusals):
        arguments = tensors(examples[0])
        traced(penalised, examples)([*map(arguments.get, names(examples[0]))]).backward()


@EACH_IN_GRAPHS
def test_errors_keep_their_kind(cpu, rng, case):
    inputs = examples_of(case, rng)[0]
    with pytest.raises(TypeError, match="must be a tensor, got str"):
        wrong = inputs | {names(inputs)[-1]: "1"}
        traced(case.function, [wrong])([*map(tensors(wrong).get, names(wrong))])


@each(has_state)
def test_updates_ask_for_eager_mode(cpu, rng, case):
    with pytest.raises(NotImplementedError, match="needs eager mode"):
        compare(case, examples_of(case, rng), rng)


@pytest.mark.parametrize(
    "name, make",
    [
        (
            "selective_scan_fn",
            lambda rng, shape: cases.scan(rng, shape, "bfloat16", groups=2) | {"reverse": True},
        ),
        ("selective_scan_fn", lambda rng, shape: cases.scan(rng, shape, is_complex=True)),
        (
            "causal_conv1d_fn",
            lambda rng, shape: cases.conv(rng, shape, "float16", weight_dtype="float32"),
        ),
        (
            "mamba_inner_fn",
            lambda rng, shape: cases.mamba(rng, shape, paddle_linear=False, is_complex=True),
        ),
        (
            "mamba_inner_fn",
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
    compare(BY_NAME[name], [make(rng, shape) for shape in SHAPES], rng)


def test_saved_mixer_loads_in_another_process(cpu, rng, tmp_path):
    case = BY_NAME["mamba_inner_fn"]
    function, examples = case.function, examples_of(case, rng)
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


@each(lambda case: not has_state(case))
def test_registered_operators_on_each_device(device, rng, case, deterministic, monkeypatch):
    """Called eagerly, for the builds of Paddle whose graphs cannot run on this GPU."""
    inputs = problem(case, rng, (2, 8, 300), "first")
    cotangents = cotangents_for(case, inputs, rng)
    expected = results_of(case, inputs, cotangents)
    monkeypatch.setattr(KernelOperator, "__call__", KernelOperator.in_graph)
    for key, result in results_of(case, inputs, cotangents).items():
        assert_equal(result, expected[key], key)
