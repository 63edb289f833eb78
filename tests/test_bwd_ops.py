import numpy as np
import paddle
import pytest

import paddle_bwd_ops as ops
from tests.support import DTYPES, Input, assert_close, on_cpu


def exact_gradients(function, inputs, dout):
    with on_cpu():
        leaves = [value.exact() for value in inputs]
        return paddle.grad([function(*leaves)], leaves, [dout.exact()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "x, y, transposes",
    [
        ((3, 5, 4), (4, 6), (False, False)),
        ((4, 5), (6, 4), (True, True)),
        ((2, 1, 5, 4), (3, 6, 4), (False, True)),
        ((4,), (2, 4, 6), (False, False)),
        ((5, 4), (4,), (False, False)),
    ],
    ids=str,
)
def test_matmul(device, rng, dtype, x, y, transposes):
    inputs = [Input(rng.standard_normal(shape), dtype) for shape in (x, y)]
    with on_cpu():
        shape = paddle.matmul(*(value.exact() for value in inputs), *transposes).shape
    dout = Input(rng.standard_normal(shape), dtype)
    actual = ops.matmul_bwd(*(value.tensor() for value in [*inputs, dout]), *transposes)

    def product(x, y):  # Paddle's own gradient needs batched operands to have one rank.
        return paddle.matmul(x, y.unsqueeze(0) if 2 < y.ndim < x.ndim else y, *transposes)

    expected = exact_gradients(product, inputs, dout)
    for gradient, reference in zip(actual, expected, strict=True):
        assert gradient.dtype == getattr(paddle, dtype)
        assert_close(gradient, reference)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "bias, axis, summed", [((6,), -1, (0, 1)), ((5,), 1, (0, 2)), ((3, 5, 6), -1, ())], ids=str
)
def test_add(device, rng, dtype, bias, axis, summed):
    inputs = [Input(rng.standard_normal(s), dtype) for s in [(3, 5, 4), (4, 6), bias, (3, 5, 6)]]
    dproduct, dbias = ops.add_bwd(*(value.tensor() for value in inputs), axis)
    assert_close(dproduct, inputs[3].values)
    assert_close(dbias, inputs[3].values.sum(summed))


def test_linear_with_no_rows(device):
    x, weight, bias, dout = (Input(np.ones(s)).tensor() for s in [(0, 4), (4, 6), (6,), (0, 6)])
    dx, dweight = ops.matmul_bwd(x, weight, dout, False, False)
    dproduct, dbias = ops.add_bwd(x, weight, bias, dout, -1)
    assert (dx.shape, dproduct.shape) == ([0, 4], [0, 6])
    assert_close(dweight, np.zeros((4, 6)))
    assert_close(dbias, np.zeros(6))


def test_linear_bad_arguments(device):
    x, weight, dout = (Input(np.ones(shape)).tensor() for shape in [(2, 4), (4, 6), (2, 5)])
    with pytest.raises(ValueError, match=r"out_grad must have shape \[2, 6\], got \[2, 5\]"):
        ops.matmul_bwd(x, weight, dout, False, False)
    with pytest.raises(ValueError, match="x and y must be multipliable"):
        ops.matmul_bwd(x, weight, dout, True, False)
    with pytest.raises(ValueError, match="bias must broadcast with x @ weight"):
        ops.add_bwd(x, weight, dout, dout, -1)
