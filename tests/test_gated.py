"""swiglu and geglu. The generic and random tests cover them too."""

import math

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels._runtime.loading import native
from tests.support import DTYPES, Input, assert_close, assert_equal, check, on_cpu, to_numpy

FUNCTIONS = {
    "swiglu": (pk.swiglu, lambda x: x / (1 + math.exp(-x))),
    "geglu": (pk.geglu, lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
    "geglu-tanh": (
        lambda *given: pk.geglu(*given, approximate=True),
        lambda x: x / (1 + math.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tails_keep_their_relative_accuracy(device, name):
    (function, formula), gate = FUNCTIONS[name], Input(np.linspace(-9, 9, 1441))
    actual = to_numpy(function(gate.tensor(), Input(np.ones(1441)).tensor()))
    assert np.allclose(actual, [*map(formula, gate.values)], rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_huge_gates_saturate(device, name):
    gate, up = Input(np.array([-1e30, -200, 200, 1e30])), Input(np.ones(4)).tensor()
    leaf = gate.tensor()
    y = FUNCTIONS[name][0](leaf, up)
    assert np.array_equal(to_numpy(y), np.maximum(gate.values, 0))
    assert to_numpy(paddle.grad([y], [leaf])[0]).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 2), (5, 4104), (700, 16), (2, 1030)])
def test_halves_are_gate_then_up(device, rng, shape, dtype):
    both = Input(rng.standard_normal(shape), dtype)
    (y,) = check(pk.swiglu, pk.swiglu_ref, {"gate": both}, rng)
    assert_equal(
        y, pk.swiglu(*(Input(half, dtype).tensor() for half in np.split(both.values, 2, 1)))
    )


def test_views_whose_axes_do_not_merge(device, rng):
    def on_view(function):
        return lambda x: function(x[:, 1:, :2, 1:, ::2])

    inputs = {"x": Input(rng.standard_normal((2, 3, 3, 4, 3, 8)))}
    check(on_view(pk.geglu), on_view(pk.geglu_ref), inputs, rng)


@pytest.mark.parametrize(
    "shapes, dtype, message",
    [
        ([(2, 5)], "float32", r"last axis must be even, got shape \[2, 5\]"),
        ([(2, 4), (1, 4)], "float32", r"up must have shape \[2, 4\]"),
        ([(2, 4), (2, 4)], "float16", "up must be float16, got float32"),
    ],
)
def test_bad_arguments(cpu, shapes, dtype, message):
    given = [
        Input(np.ones(s), d).tensor() for s, d in zip(shapes, (dtype, "float32"), strict=False)
    ]
    with pytest.raises(ValueError, match=f"swiglu: .*{message}"):
        pk.swiglu(*given)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [37, 1032])
@pytest.mark.parametrize("is_halves", [False, True])
def test_the_backward_can_leave_y_in_dys_place(device, rng, dtype, width, is_halves):
    both, dy = (Input(rng.standard_normal((5, n)), dtype) for n in (2 * width, width))
    whole, given = both.tensor().detach(), dy.tensor().detach()
    pair = (whole, None) if is_halves else (whole[:, :width], whole[:, width:])
    dgate, dup = native("gated").backward_leaving_y(*pair, given, 0)
    with on_cpu():
        exact = both.exact()
        y = pk.swiglu_ref(exact)
        (expected,) = paddle.grad([y], [exact], [dy.exact()])
    assert_close(given, y)
    assert_close(dgate if is_halves else paddle.concat([dgate, dup], 1), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("transpose_y", [False, True])
def test_a_product_added_in_place(gpu, rng, dtype, transpose_y):
    shapes = [(24, 40), (24, 17), (40, 17)] if transpose_y else [(24, 40), (17, 24), (17, 40)]
    sums, a, b = (Input(rng.standard_normal(shape), dtype, frozen=True) for shape in shapes)
    paddle.matmul(a.tensor(), a.tensor(), True)  # Loads cuBLAS.
    actual = sums.tensor()
    assert native("gated").try_add_product(actual, a.tensor(), b.tensor(), transpose_y)
    product = a.values @ b.values.T if transpose_y else a.values.T @ b.values
    assert_close(actual, sums.values + product)
