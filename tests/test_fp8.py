"""The casts against ml_dtypes, bit for bit, and the product against float64."""

import itertools

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_kernels import fp8
from paddle_kernels.fp8.quantized import times_transposed
from paddle_kernels.reference.fp8 import after_cast
from tests.support import TOLERANCE, Input, assert_close, to_numpy

TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
BLOCKS = {"tensor": None, "row": (1, 10**6), "block": (1, 128), "block2d": (128, 128)}
EACH_FORMAT = pytest.mark.parametrize("format", TYPES)
EACH_SCALING = pytest.mark.parametrize("scaling", BLOCKS)
EACH_DTYPE = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def largest(format):
    return np.float32(ml_dtypes.finfo(TYPES[format]).max)


def expected_cast(values, format, scaling):
    """The bytes and the inverse scales."""
    values, (height, width) = values.astype("float32"), BLOCKS[scaling] or values.shape
    starts = np.arange(0, values.shape[0], height), np.arange(0, values.shape[1], width)
    amax = np.maximum.reduceat(np.maximum.reduceat(np.abs(values), starts[0]), starts[1], 1)
    scales = largest(format) / amax
    scales = np.ldexp(np.float32(0.5), np.frexp(scales)[1]) if "block" in scaling else scales
    rows, columns = np.indices(values.shape)
    scaled = values * scales[rows // height, columns // width]
    codes = scaled.clip(-largest(format), largest(format)).astype(TYPES[format])
    return codes.view("uint8"), 1 / scales


def exact_values(q):
    codes = q.data.contiguous().numpy().view(TYPES[q.format]).astype(float)
    (height, width), (rows, columns) = BLOCKS[q.scaling] or codes.shape, np.indices(codes.shape)
    return codes * to_numpy(q.inverse_scales)[rows // height, columns // width]


def assert_product(actual, expected, kernel):
    """Hopper's tensor cores keep about 14 bits of each 128 products' sum, which only fp32 shows."""
    is_coarse = kernel == "gpu" and actual.dtype == paddle.float32
    assert_close(actual, expected, tolerance=TOLERANCE["float16"] if is_coarse else None)


def varied(rng, shape):
    """Rows and columns of very different sizes."""
    return (
        rng.standard_normal(shape)
        * 4 ** rng.normal(size=(shape[0], 1))
        * 2 ** rng.normal(size=shape[1])
    )


@EACH_FORMAT
def test_every_half_and_the_floats_beside_it(device, format):
    halves = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
    beside = [np.nextafter(halves, np.float32(end)) for end in (np.inf, -np.inf)]
    values = np.concatenate([halves, *beside, np.float32([3e38, -3e38, 1e-45])])
    q = fp8.quantize(paddle.to_tensor(values), format)
    assert q.inverse_scales.tolist() == [[1]]  # As there is a NaN.
    expected = values.clip(-largest(format), largest(format)).astype(TYPES[format])
    is_nan = np.isnan(values)
    assert np.array_equal(q.data.numpy()[~is_nan], expected.view("uint8")[~is_nan])
    assert np.array_equal(q.dequantize().numpy(), expected.astype("float32"), equal_nan=True)


@EACH_FORMAT
def test_every_byte_is_read_right(device, format):
    codes = np.arange(256, dtype="uint8")
    q = fp8.Quantized(paddle.to_tensor(codes), paddle.ones([1, 1]), format)
    expected = codes.view(TYPES[format]).astype("float32")
    assert np.array_equal(q.dequantize().numpy(), expected, equal_nan=True)


@EACH_FORMAT
@EACH_SCALING
@EACH_DTYPE
@pytest.mark.parametrize(
    "shape, layout",
    [((300, 257), "first"), ((136, 264), "first"), ((128, 256), "last"), ((1, 5), "first+gaps")],
    ids=str,
)
def test_bytes_and_scales(device, rng, format, scaling, dtype, shape, layout):
    x = Input(varied(rng, shape), dtype, layout)
    q = fp8.quantize(x.tensor(), format, scaling, transpose=True)
    assert q.T.T.data is q.data and q.T.dtype == q.dtype == getattr(paddle, dtype)
    for cast, values in ((q, x.values), (q.T, x.values.T)):
        codes, inverse_scales = expected_cast(values, format, scaling)
        assert np.array_equal(cast.data.numpy(), codes)
        assert np.array_equal(cast.inverse_scales.numpy(), inverse_scales)
        assert np.array_equal(after_cast(values, format, scaling), exact_values(cast))
        assert_close(cast.dequantize(), exact_values(cast))


@EACH_FORMAT
@EACH_SCALING
@EACH_DTYPE
def test_any_finite_input_stays_finite(device, format, scaling, dtype):
    limits = ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype))
    for size in map(float, (0, limits.smallest_subnormal, limits.tiny, 1, limits.max)):
        x = Input(np.array([[size, -size, 0]]), dtype)
        q = fp8.quantize(x.tensor(), format, scaling)
        assert 2.0**-126 <= q.inverse_scales.item() < np.inf
        assert (np.abs(to_numpy(q.dequantize()) - x.values) <= size / 8 + 2.0**-133).all()


@EACH_SCALING
def test_a_nan_spoils_no_other_block(device, rng, scaling):
    values = rng.standard_normal((200, 200))
    clean = fp8.quantize(Input(values).tensor(), scaling=scaling)
    values[3, 5] = np.nan
    q = fp8.quantize(Input(values).tensor(), scaling=scaling)
    assert np.argwhere(np.isnan(q.dequantize().numpy())).tolist() == [[3, 5]]
    assert (q.inverse_scales.numpy() != clean.inverse_scales.numpy()).sum() == 1


@pytest.mark.parametrize("formats", itertools.product(TYPES, TYPES), ids="-".join)
@pytest.mark.parametrize("scalings", itertools.product(BLOCKS, BLOCKS), ids="-".join)
def test_products(product_kernel, rng, monkeypatch, formats, scalings):
    monkeypatch.setenv("PADDLE_KERNELS_VECTOR_FLOATS", rng.choice(["4", "8", "16"]))
    rows, inner, columns = (int(rng.choice([1, 7, 128, 200, 272, 401])) for _ in range(3))
    factors = [Input(rng.standard_normal(s)).tensor() for s in ((rows, inner), (inner, columns))]
    a, b = map(fp8.quantize, factors, formats, scalings, (False, True))
    bias = Input(rng.standard_normal(columns), "bfloat16", frozen=True)
    expected = exact_values(a) @ exact_values(b.T).T + bias.values
    for dtype in (None, "float16", paddle.bfloat16):
        assert_product(fp8.matmul(a, b, bias.tensor(), dtype), expected, product_kernel)


@EACH_DTYPE
@pytest.mark.parametrize("scaling", ["tensor", "block"])
@pytest.mark.parametrize("sizes", [(130, 272, 264), (7, 200, 33), (2300, 16, 2100)], ids=str)
def test_a_product_added_to_another(product_kernel, rng, dtype, scaling, sizes):
    rows, inner, columns = sizes
    a, b = (
        fp8.quantize(Input(rng.standard_normal((size, inner))).tensor(), scaling=scaling)
        for size in (rows, columns)
    )
    earlier = Input(10 * rng.standard_normal((rows, columns)), dtype, frozen=True)
    sums = times_transposed(a, b, getattr(paddle, dtype), sums=earlier.tensor())
    assert_product(sums, earlier.values + exact_values(a) @ exact_values(b).T, product_kernel)


@pytest.mark.parametrize("scaling", ["tensor", "block2d"])
def test_a_transposition_that_is_a_view(device, rng, scaling):
    a, b = (Input(varied(rng, (260, size))).tensor() for size in (130, 140))
    viewed, made = ([fp8.quantize(t, "e4m3", scaling, flag) for t in (a, b)] for flag in (0, 1))
    results = [fp8.matmul(left.T, right).numpy() for left, right in (viewed, made)]
    assert results[0].shape == (130, 140) and np.array_equal(*results)


def test_a_long_sum_of_one_sign(product_kernel, rng):
    a, b = (fp8.quantize(Input(rng.uniform(0.5, 1, s)).tensor()) for s in ((4, 65536), (65536, 8)))
    assert_product(fp8.matmul(a, b), exact_values(a) @ exact_values(b), product_kernel)


@EACH_SCALING
@pytest.mark.parametrize("sizes", [(0, 4, 5), (3, 0, 5), (3, 4, 0)], ids=str)
def test_empty_factors(device, scaling, sizes):
    a, b = (
        fp8.quantize(Input(np.ones(s)).tensor(), "e4m3", scaling, True)
        for s in (sizes[:2], sizes[1:])
    )
    y = fp8.matmul(a, b)
    assert a.dequantize().shape == [*sizes[:2]] and y.shape == [*sizes[::2]]
    assert not to_numpy(y).any()


def test_leading_axes_count_as_rows(device, rng):
    x = Input(rng.standard_normal((2, 3, 8))).tensor()
    q, flat = (fp8.quantize(t, scaling="row", transpose=True) for t in (x, x.reshape([6, 8])))
    assert (q.shape, q.T.shape, fp8.matmul(q, flat.T).shape) == ([2, 3, 8], [8, 6], [2, 3, 6])
    assert np.array_equal(q.dequantize().numpy().reshape(6, 8), flat.dequantize().numpy())


@EACH_FORMAT
def test_exchange_with_paddles_float8(cpu, rng, format):
    q = fp8.quantize(Input(rng.standard_normal((4, 8))).tensor(), format, "row")
    if paddle.__version__ < "3":
        with pytest.raises(NotImplementedError, match="has no float8 types"):
            q.as_float8()
        return
    tensor = q.as_float8()
    assert_close(tensor.astype("float32") * q.inverse_scales, exact_values(q))
    back = fp8.Quantized.from_float8(tensor, q.inverse_scales, "row")
    assert back.data.data_ptr() == q.data.data_ptr() and back.format == format
    assert_close(back.dequantize(), exact_values(q))


def test_bad_arguments(cpu):
    x = paddle.ones([4, 8])
    q, by_row, learned = fp8.quantize(x), fp8.quantize(x, scaling="row"), Input(np.ones(4)).tensor()
    for call, error, message in [
        (lambda: fp8.quantize(x, "e3m4"), ValueError, "format must be one of e4m3, e5m2"),
        (lambda: fp8.quantize(x, scaling="tile"), ValueError, "scaling must be one of"),
        (lambda: fp8.quantize(x.astype("int32")), ValueError, "x must be float32"),
        (lambda: fp8.quantize(x.sum()), ValueError, "x must have at least 1 axis"),
        (lambda: fp8.quantize(x.numpy()), TypeError, "x must be a tensor"),
        (lambda: fp8.matmul(q, x), TypeError, "b must be a Quantized"),
        (lambda: fp8.matmul(q, q), ValueError, "b must have 8 rows, got 4"),
        (lambda: fp8.matmul(q.T, by_row), ValueError, "transpose=True"),
        (lambda: fp8.matmul(q, q.T, x[0]), ValueError, r"bias must have shape \[4\]"),
        (lambda: fp8.matmul(q, q.T, learned), NotImplementedError, "has no gradient"),
        (lambda: fp8.matmul(q, q.T, out_dtype="int8"), ValueError, "out_dtype must be"),
        (fp8.Quantized(q.data, x).dequantize, ValueError, "inverse_scales must have shape"),
        (fp8.Quantized(x, q.inverse_scales).dequantize, ValueError, "data must be uint8"),
        (lambda: fp8.linear(x, x.T, recipe="delayed"), ValueError, "recipe must be one of"),
    ]:
        with pytest.raises(error, match=message):
            call()
