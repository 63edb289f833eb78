import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.support import DTYPES, Input, assert_close, assert_equal, check, on_cpu, to_numpy

MASKED = pk.scaled_masked_softmax, pk.scaled_masked_softmax_ref
CAUSAL = pk.scaled_causal_softmax, pk.scaled_causal_softmax_ref


def check_softmax(functions, rng, x, mask=None, scale=0.7):
    """Returns y. The gradient is compared given that y, whose rounding the backward inherits."""
    function, reference = functions
    dy = Input(rng.standard_normal(x.values.shape), x.dtype, x.layout)
    leaf, masks = x.tensor(), [] if functions is CAUSAL else [mask]
    y = function(leaf, *(m and m.tensor() for m in masks), scale)
    with on_cpu():
        assert_close(y, reference(x.exact(), *(m and m.exact() for m in masks), scale), "y")
    given = dy.tensor()
    (dx,) = paddle.grad([y], [leaf], [given])
    weights = to_numpy(y)
    mean = (weights * dy.values).sum(-1, keepdims=True)
    assert_close(dx, scale * weights * (dy.values - mean), "dx")
    assert y.dtype == dx.dtype == leaf.dtype
    assert np.array_equal(to_numpy(given), dy.values) and not to_numpy(dx)[weights == 0].any()
    return weights


def future(queries, keys):
    return np.arange(keys) > np.arange(keys - queries, keys)[:, None]


def test_references_against_numpy(cpu, rng):
    x, terms = rng.standard_normal((2, 3, 5)), rng.standard_normal(5)
    tensor = paddle.to_tensor(x)
    for actual, weights in [
        (MASKED[1](tensor, paddle.to_tensor(terms), 0.3), np.exp(0.3 * x + terms)),
        (
            MASKED[1](tensor, paddle.to_tensor(terms == terms[1]), 0.3),
            np.exp(0.3 * x) * (terms != terms[1]),
        ),
        (CAUSAL[1](tensor, 0.3), np.exp(0.3 * x) * np.tri(3, 5, 2)),
    ]:
        assert_close(actual, weights / weights.sum(2, keepdims=True), tolerance=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "keys",
    [1, 3, 8, 17, 63, 127, 129, 512, 1000, 2048, 3080, 4099, 8192, 16384, 32768, 32769, 131072],
)
def test_any_length(device, rng, dtype, keys):
    queries = 37 if keys < 2048 else 3
    x = Input(rng.normal(0, 3, (2, 2, queries, keys)), dtype)
    mask = Input(rng.random((2, 1, queries, keys)) < 0.3, "bool")
    check_softmax(MASKED, rng, x)
    assert not (check_softmax(MASKED, rng, x, mask) * mask.values).any()
    assert not (check_softmax(CAUSAL, rng, x) * future(queries, keys)).any()


@pytest.mark.parametrize("mask_dtype", ["bool", "uint8", *DTYPES])
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 150, 40), (1, 3, 150, 40), (1, 1, 150, 40), (2, 1, 1, 40), (40,), (150, 1)],
    ids=str,
)
def test_masks(device, rng, mask_dtype, shape):
    hidden = rng.random(shape) < 0.3
    values = (
        np.where(hidden, -np.inf, rng.standard_normal(shape))
        if "float" in mask_dtype
        else 2 * hidden
    )
    for dtype in DTYPES:
        x = Input(rng.standard_normal((2, 3, 150, 40)), dtype)
        assert not (
            check_softmax(MASKED, rng, x, Input(values, mask_dtype, frozen=True)) * hidden
        ).any()


@pytest.mark.parametrize("mask_dtype", ["bool", "float16"])
def test_large_mask_that_the_heads_share(device, rng, mask_dtype):
    mask = Input(rng.random((2, 1, 1100, 2048)) < 0.3, mask_dtype, frozen=True)
    check_softmax(MASKED, rng, Input(rng.standard_normal((2, 2, 1100, 2048)), "float16"), mask)


@pytest.mark.parametrize("shape", [(5, 70, 70), (2, 3, 6, 300), (2, 1, 1, 33), (9, 4)], ids=str)
def test_causal_gradient_against_autograd(device, rng, shape):
    check(*CAUSAL, {"x": Input(rng.standard_normal(shape)), "scale": 0.4}, rng)


@pytest.mark.parametrize("bias", [(3, 6, 20), (20,)], ids=str)
def test_learned_bias_gets_a_gradient(device, rng, bias):
    x, mask = (Input(rng.standard_normal(shape)) for shape in ((2, 3, 6, 20), bias))
    check(*MASKED, {"x": x, "mask": mask, "scale": 0.4}, rng)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [67, 256, 40000])
def test_hidden_scores_do_not_matter(device, rng, dtype, keys):
    x, dy = (Input(rng.standard_normal((2, 40, keys)), dtype) for _ in range(2))
    hidden, results = future(40, keys), []
    for _ in range(2):
        leaf = x.tensor()
        y = pk.scaled_causal_softmax(leaf)
        masked = pk.scaled_masked_softmax(leaf, paddle.to_tensor(hidden))
        results.append([y, masked, *paddle.grad([y], [leaf], [dy.tensor()])])
        x.values[:, hidden] = dy.values[:, hidden] = np.nan
    for pair in zip(*results, strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize("keys", [5, 2048, 70000])
def test_rows_with_nothing_left(device, rng, keys):
    x, hidden = Input(rng.standard_normal((3, keys))), np.zeros((3, keys), bool)
    hidden[0], hidden[1, :-1] = True, True
    for mask in (Input(hidden, "bool"), Input(np.where(hidden, -np.inf, 0), frozen=True)):
        assert np.allclose(check_softmax(MASKED, rng, x, mask).sum(1), [0, 1, 1])


@pytest.mark.parametrize("keys", [5, 2048, 70000])
def test_infinite_gradient_at_a_hidden_place_stays_there(device, rng, keys):
    hidden = rng.random((2, keys)) < [[0.5], [1]]
    x, dy = Input(rng.standard_normal((2, keys))), rng.standard_normal((2, keys))
    results = []
    for filler in (0, -np.inf):
        leaf = x.tensor()
        y = pk.scaled_masked_softmax(leaf, Input(hidden, "bool").tensor())
        results += paddle.grad([y], [leaf], [Input(np.where(hidden, filler, dy)).tensor()])
    assert_equal(*results)


@pytest.mark.parametrize("scale", [0, -2, 50])
def test_any_scale_on_large_scores(device, rng, scale):
    x = Input(rng.integers(-6e4, 6e4, (3, 7, 100)), "float16")
    check_softmax(CAUSAL, rng, x, scale=scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["last", "first+offset", "first+gaps"])
def test_views(device, rng, dtype, layout):
    x = Input(rng.standard_normal((2, 3, 9, 64)), dtype, layout)
    check_softmax(MASKED, rng, x, Input(rng.random((9, 64)) < 0.3, "bool", layout))
    check_softmax(CAUSAL, rng, x)


def test_aligned_rows_that_are_not_end_to_end(device, rng):
    x, dy = (Input(rng.standard_normal(shape)) for shape in ((2, 3, 9, 64), (2, 9, 3, 64)))
    view = dy.tensor().transpose([0, 2, 1, 3])
    assert_close(*(pk.scaled_masked_softmax(t) for t in (view, view.clone().contiguous())))
    y = pk.scaled_masked_softmax(x.tensor())
    dx = pk.load("fused_softmax").backward(view, y, 1.0, False)
    weights, given = to_numpy(y), dy.values.swapaxes(1, 2)
    assert_close(dx, weights * (given - (weights * given).sum(-1, keepdims=True)))


@pytest.mark.parametrize("shape", [(65537, 1, 1, 3), (1, 65537, 1, 3), (1, 1, 65537, 3)], ids=str)
def test_more_than_65535_of_each_axis(device, rng, shape):
    check_softmax(MASKED, rng, Input(rng.standard_normal(shape)))


def test_bad_arguments(device):
    x = Input(np.ones((2, 3, 4))).tensor()
    for arguments, error, message in [
        (
            (x, x[:, :2].detach()),
            ValueError,
            r"mask must broadcast to \[2, 3, 4\], got \[2, 2, 4\]",
        ),
        ((x, Input(np.ones(4), "int32").tensor()), ValueError, "mask must be bool, uint8, float32"),
        ((x.unsqueeze([0, 1]),), ValueError, "x must have 1 to 4 axes"),
        ((x, np.ones(4)), TypeError, "mask must be a tensor, got ndarray"),
        ((x, None, "1"), TypeError, "scale must be a number, got str"),
    ]:
        with pytest.raises(error, match=f"scaled_masked_softmax: {message}"):
            pk.scaled_masked_softmax(*arguments)
    with pytest.raises(ValueError, match="scaled_causal_softmax: x must have 2 to 4 axes"):
        pk.scaled_causal_softmax(x[0, 0])
