"""Every function and layer under Paddle 3's default `to_static`, which may break the graph."""

import copy
import sys

import paddle
import pytest
from paddle import nn

import paddle_kernels as pk
from paddle_kernels import fp8
from tests.graph_breaks import NEEDS_GRAPH_BREAKS, in_new_process, with_breaks
from tests.model_checks import take_gradients
from tests.operators import BY_NAME, EACH_CASE
from tests.support import Input, assert_close
from tests.test_every_graph import Call, compare, examples_of

pytestmark = NEEDS_GRAPH_BREAKS
WIDTH = 64


def int4():
    return pk.quantize_weight(paddle.randn([WIDTH, WIDTH]) / 8, 4, 32)


class Holder(nn.Layer):
    """A user's layer, which keeps an object of ours and calls a function with it."""

    def __init__(self, held, function):
        super().__init__()
        self.held, self.function = held, function

    def forward(self, x):
        return self.function(x, self.held)


def quantized_experts(x, weights):
    rows = x.reshape([-1, WIDTH])
    experts = (paddle.arange(rows.shape[0]) % 2).astype("int32").unsqueeze(1)
    shares = paddle.ones([rows.shape[0], 1])
    return pk.moe_mlp(rows, experts, shares, weights, weights, weights).reshape(x.shape)


def fp8_product(x, weight):
    rows = fp8.quantize(x.detach().reshape([-1, WIDTH]))
    return x + fp8.matmul(rows, weight.T).reshape(x.shape) + rows.dequantize().sum()


def norm_over_two_axes(x, norm):
    squares = x.reshape([2, -1, 8, 8])
    return norm(squares, residual=squares)[0].reshape(x.shape)


LAYERS = {
    "RMSNorm": lambda: pk.RMSNorm(WIDTH),
    "LayerNorm": lambda: pk.LayerNorm(WIDTH),
    "LayerNorm over two axes": lambda: Holder(pk.LayerNorm([8, 8]), norm_over_two_axes),
    "Mamba2": lambda: pk.Mamba2(WIDTH, 4, headdim=8),
    "QuantizedLinear": lambda: pk.QuantizedLinear(int4()),
    "weight_only_linear": lambda: Holder(int4(), lambda x, w: pk.weight_only_linear(x, w)),
    "dequantize": lambda: Holder(int4(), lambda x, weight: x @ weight.dequantize()),
    "quantized experts": lambda: Holder([int4(), int4()], quantized_experts),
    "fp8.matmul": lambda: Holder(fp8.quantize(paddle.randn([WIDTH, WIDTH]) / 8), fp8_product),
    "fp8.LayerNormLinear": lambda: fp8.LayerNormLinear(WIDTH, WIDTH),
    "fp8.LayerNormMLP": lambda: fp8.LayerNormMLP(WIDTH, 32, activation="swiglu"),
    **{
        f"fp8.Linear, {recipe}": lambda recipe=recipe: fp8.Linear(WIDTH, WIDTH, recipe=recipe)
        for recipe in ("current", "delayed", "blockwise")
    },
}


def compare_function(name, rng):
    case = BY_NAME[name]
    examples = examples_of(case, rng)
    compare(case, examples, rng, with_breaks(Call(case.function, examples[0])))


@EACH_CASE
def test_functions(rng, case):
    in_new_process(compare_function, case.name, rng)


def compare_layer(name, rng):
    paddle.seed(0)
    eager = nn.Sequential(nn.Linear(WIDTH, WIDTH), LAYERS[name](), nn.Linear(WIDTH, 8))
    graph = with_breaks(copy.deepcopy(eager))
    # A shape that returns is served from the cache, which must not keep a layer's old state.
    for size, length in enumerate((5, 5, 5, 9), 1):
        x = Input(size * rng.standard_normal((2, length, WIDTH))).tensor()
        results = graph(x), eager(x)
        assert_close(*results, "result")
        for result in results:
            result.sum().backward()
        actual, expected = map(take_gradients, (graph, eager))
        assert expected and actual.keys() == expected.keys()
        for key, gradient in expected.items():
            assert_close(actual[key], gradient, key)
    graph.eval(), eager.eval()
    with paddle.no_grad():
        assert_close(graph(x), eager(x), "result in evaluation")


@pytest.mark.parametrize("name", LAYERS)
def test_layers(rng, name):
    in_new_process(compare_layer, name, rng)


def compare_first_call():
    def step(x, state, weight):
        return pk.causal_conv1d_update(x + 1, state, weight)

    assert "causal_conv1d_cuda_pd" not in sys.modules
    paddle.seed(0)
    x, state, weight = paddle.randn([2, 8]), paddle.randn([2, 8, 3]), paddle.randn([8, 4])
    with paddle.no_grad():
        assert_close(with_breaks(step)(x, state.clone(), weight), step(x, state, weight))


def test_a_graph_loads_the_extension():
    in_new_process(compare_first_call)
