import numpy as np
import paddle
import pytest

import fast_ln
import fused_ln
from paddle_kernels import layer_norm, layer_norm_ref, rms_norm, rms_norm_ref
from tests import cases
from tests.support import (
    DTYPES,
    Input,
    assert_close,
    assert_equal,
    check,
    gradients,
    random_like,
    tensors,
    to_numpy,
)

NORMS = pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
# name: (function, centered, whether its statistics are flat)
OPERATORS = {
    "fast_ln": (fast_ln.fast_ln, True, False),
    "fast_rms_norm": (fast_ln.fast_rms_norm, False, True),
    "fused_ln": (fused_ln.fused_ln, True, True),
    "fused_rms_norm": (fused_ln.fused_rms_norm, False, False),
}


def functions(centered):
    return (layer_norm, layer_norm_ref) if centered else (rms_norm, rms_norm_ref)


@NORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        *[(5,), (70, 8), (3, 50, 128), (2, 3, 2, 7, 111), (37, 768), (9, 1000), (5, 4097)],
        *[(700, 1024), (6, 5120), (3, 8192), (3, 12800), (2, 32768), (2, 65536)],
        *[(40, 16385), (2, 131072), (1500, 200), (1500, 203), (9001, 120), (200, 12800)],
        (4301, 520),
    ],
    ids=str,
)
def test_any_width(device, rng, centered, dtype, shape):
    check(*functions(centered), cases.norm(rng, shape, dtype, centered=centered), rng)


@NORMS
@pytest.mark.parametrize("rows", [3, 151, 1101, 2201])
@pytest.mark.parametrize("width", [520, 1016, 1528, *range(776, 9000, 1024)])
def test_each_number_of_packs(gpu, rng, centered, rows, width):
    check(*functions(centered), cases.norm(rng, (rows, width), "bfloat16", centered=centered), rng)


@NORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("width", [264, 77])
def test_y_has_the_weights_dtype(device, rng, centered, dtype, weight_dtype, width):
    inputs = cases.norm(rng, (19, width), dtype, weight_dtype, centered)
    (y,) = check(*functions(centered), inputs, rng)
    assert y.dtype == getattr(paddle, weight_dtype)


@NORMS
@pytest.mark.parametrize(
    "shape", [(65536 + 3, 16), (2, 1000003), (2, 1 << 18), (2, 1 << 20)], ids=str
)
def test_many_rows_and_huge_rows(device, rng, centered, shape):
    inputs = cases.norm(rng, shape, "float16", centered=centered)
    check(*functions(centered), inputs, rng)


@NORMS
@pytest.mark.parametrize("layout", ["last", "first+offset", "first+gaps"])
def test_views(device, rng, centered, layout):
    inputs = cases.norm(rng, (6, 4096), "float16", centered=centered)
    inputs["x"].layout, inputs["weight"].layout = layout, "first+offset"
    check(*functions(centered), inputs, rng)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_contract(device, rng, name):
    function, centered, flat = OPERATORS[name]
    inputs = cases.norm(rng, (2, 3, 768), "float32", "bfloat16", centered)

    def by_keyword(weight, **others):
        return function(scale=weight, **others)

    check(lambda **arguments: by_keyword(**arguments)[0], functions(centered)[1], inputs, rng)
    results = by_keyword(**tensors(inputs))
    assert isinstance(results, list)
    x = inputs["x"].values.reshape((6, 768) if flat else (2, 3, 768))
    mean = x.mean(-1) * centered
    invvar = (((x - mean[..., None]) ** 2).mean(-1) + 1e-5) ** -0.5
    for actual, expected in zip(results[1:], [mean, invvar][not centered :], strict=True):
        assert actual.dtype == paddle.float32
        assert_close(actual, expected)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("layout", ["first", "last", "first+offset"])
def test_operators_without_gradients(device, rng, name, layout):
    function, centered, _ = OPERATORS[name]
    inputs = cases.norm(rng, (2, 3, 64), "float16", centered=centered)
    inputs["x"].layout = layout
    arguments = tensors(inputs)
    strides = arguments["x"].strides
    with paddle.no_grad():
        results = function(*arguments.values())
    assert isinstance(results, list) and arguments["x"].strides == strides
    for result, expected in zip(results, function(*tensors(inputs).values()), strict=True):
        assert result.stop_gradient
        assert_equal(result, expected)


def test_rounds_before_scaling(device, rng):
    inputs = cases.norm(rng, (4, 256), "bfloat16", centered=False)
    y, invvar = fused_ln.fused_rms_norm(*tensors(inputs).values())
    normalized = Input(inputs["x"].values * to_numpy(invvar)[:, None], "bfloat16").values
    assert np.array_equal(
        to_numpy(y), Input(normalized * inputs["weight"].values, "bfloat16").values
    )


@pytest.mark.parametrize("forward", [fast_ln.fast_rms_norm, fused_ln.fused_rms_norm])
def test_gradient_function_equals_autograd(device, rng, forward):
    arguments = tensors(cases.norm(rng, (2, 5, 96), "bfloat16", centered=False))
    x, scale, epsilon = arguments.values()
    y, invvar = forward(x, scale, epsilon)
    dy = random_like(y, rng).tensor()
    direct = fused_ln.fused_rms_norm_grad_func(x, scale, invvar, dy, epsilon)
    for pair in zip(direct, gradients([y], arguments, [dy]).values(), strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize(
    "shape", [(8, 2048), (300, 2048), (9000, 64), (8, 2047), (2, 65536)], ids=str
)
def test_mean_that_dwarfs_the_spread(device, rng, shape):
    inputs = cases.norm(rng, shape)
    inputs["x"] = Input(rng.normal(1000, 1, shape))
    # fp32 holds such a mean to 3e-5; taking E[x^2] - mean^2 would be off by 6e-2.
    check(layer_norm, layer_norm_ref, inputs, rng, tolerance=3e-4)


@pytest.mark.parametrize("rows", [3, 300])
def test_constant_rows(device, rng, rows):
    inputs = cases.norm(rng, (rows, 1024)) | {"x": Input(np.full((rows, 1024), 3.25))}
    assert_equal(layer_norm(**tensors(inputs))[-1], inputs["bias"].tensor())


@NORMS
def test_zero_weights(device, rng, centered):
    inputs = cases.norm(rng, (8, 64), centered=centered)
    inputs["weight"].values[::2] = 0
    check(*functions(centered), inputs, rng)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_converts_exactly(device, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bias = paddle.to_tensor(bits.view(np.float16) if dtype == "float16" else bits)
    zeros = Input(np.zeros(1 << 16), dtype).tensor()
    np.testing.assert_array_equal(to_numpy(layer_norm(zeros, zeros, bias)), to_numpy(bias))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"weight": Input(np.ones(7))}, r"layer_norm: weight must have shape \[8\], got \[7\]"),
        ({"bias": Input(np.ones(8), "float16")}, "bias must be float32, got float16"),
        ({"x": Input(np.ones((2, 8)), "float64")}, "x must be float32, float16 or bfloat16"),
        ({"epsilon": -1}, "epsilon must not be negative, got -1"),
    ],
)
def test_bad_arguments(device, rng, change, message):
    with pytest.raises(ValueError, match=message):
        layer_norm(**tensors(cases.norm(rng, (2, 8)) | change))
