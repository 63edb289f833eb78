"""Quantising a weight and multiplying by it. The generic and random tests cover the product too."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels._runtime import tiles
from paddle_kernels.reference.weight_only import exact_weight
from tests.support import DTYPES, Input, assert_close, assert_equal, to_numpy

EACH_FORM = pytest.mark.parametrize(
    "bits, group_size", [(bits, size) for bits in (4, 8) for size in (32, 64, 128, None)]
)


def frozen(values, dtype="float32", layout="first"):
    return Input(values, dtype, layout, frozen=True)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_is_the_headers(rng, bits):
    codes, fields = rng.integers(2**bits, size=(70, 21)), 32 // bits
    words = tiles.pack(codes, bits)
    seen = np.full((words.shape[1] * 256 // bits, 32), -1)
    for across, down, g, t, i, f in np.ndindex(*words.shape[:2], 8, 4, 4, fields):
        j = i * fields // 2 + f % (fields // 2)
        row, column = 8 * (j // 2) + 2 * t + f // (fields // 2), g + 8 * (j % 2)
        word = int(words[across, down, 16 * g + 4 * t + i])
        seen[down * 256 // bits + row, 16 * across + column] = word >> f * bits & 2**bits - 1
    assert (seen >= 0).all() and np.array_equal(seen[:70, :21], codes)
    assert np.array_equal(tiles.unpack(words, (70, 21), bits), codes)


@EACH_FORM
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_point", [False, True])
def test_each_weight_goes_to_the_nearest_step(device, rng, bits, group_size, dtype, zero_point):
    values = rng.standard_normal((200, 37)) * 10 ** rng.uniform(-4, 3, 37) + np.arange(37) % 3
    values[:, 5] = 0
    given = frozen(values, dtype, "last" if zero_point else "first")
    weight = pk.quantize_weight(given.tensor(), bits, group_size, zero_point)
    exact, size = exact_weight(weight), group_size or 200
    for first in range(0, 200, size):
        own = given.values[first : first + size]
        low, high = own.min(0, initial=0), own.max(0, initial=0)
        step = (high - low if zero_point else 2 * np.maximum(high, -low)) / (2**bits - 1)
        # A scale is rounded up, by at most bf16's last place or fp16's least number.
        assert (abs(exact[first : first + size] - own) <= step / 2 * (1 + 2**-7) + 2**-25).all()
    assert not exact[:, 5].any()
    assert_equal(weight.dequantize(), frozen(exact, dtype).tensor())


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("zero_point", [False, True])
def test_a_weight_that_is_not_finite_shows_in_its_group(device, rng, poison, zero_point):
    values, expected = rng.standard_normal((72, 20)), np.zeros((72, 20), bool)
    values[40, 17], expected[32:64, 17] = poison, True
    weight = pk.quantize_weight(frozen(values, "float16").tensor(), 4, 32, zero_point)
    assert np.array_equal(np.isnan(to_numpy(weight.dequantize())), expected)
    y = pk.weight_only_linear(frozen(np.ones((2, 72)), "float16").tensor(), weight)
    assert np.array_equal(np.isnan(to_numpy(y)), [expected.any(0)] * 2)


@EACH_FORM
@pytest.mark.parametrize("lanes", ["4", "8", "16"])
def test_each_path(product_kernel, rng, monkeypatch, bits, group_size, lanes):
    monkeypatch.setenv("PADDLE_KERNELS_VECTOR_FLOATS", lanes)
    dtype = "float32" if product_kernel == "cpu" else "float16"
    values = rng.standard_normal((1100, 50)) * rng.uniform(0.1, 2, (1100, 1))
    weight = pk.quantize_weight(frozen(values, dtype).tensor(), bits, group_size, True)
    for tokens in (1, 7, 16, 37):
        x = frozen(rng.standard_normal((tokens, 1100)), dtype)
        assert_close(pk.weight_only_linear(x.tensor(), weight), x.values @ exact_weight(weight))


@EACH_FORM
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(1096, 400), (200, 17000), (4100, 136), (520, 19000)], ids=str)
def test_each_shape_of_job(gpu, rng, bits, group_size, dtype, shape):
    """Scales are powers of two here, so that no weight needs rounding."""
    weight = pk.quantize_weight(
        frozen(rng.standard_normal(shape), dtype).tensor(), bits, group_size, bits == 4
    )
    scales = 2.0 ** rng.integers(-bits - 3, -bits, weight.scales.shape)
    weight = replace(weight, scales=frozen(scales, dtype).tensor())
    exact, bias = exact_weight(weight), frozen(rng.standard_normal(shape[1]))
    for tokens in (5, 16, 31, 64, 90, 100, 140, 150, 190, 250, 280, 300, 530):
        x = frozen(rng.standard_normal((tokens, shape[0])), dtype)
        y, again = (pk.weight_only_linear(x.tensor(), weight, bias.tensor()) for _ in range(2))
        assert_close(y, x.values @ exact + bias.values, f"{tokens} tokens")
        assert_equal(y, again)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_long_sums_of_one_sign_are_in_fp32(product_kernel, rng, dtype):
    weight = pk.quantize_weight(frozen(rng.uniform(0.5, 1, (18944, 16)), dtype).tensor())
    x = frozen(rng.uniform(0.5, 1, (3, 18944)), dtype)
    assert_close(pk.weight_only_linear(x.tensor(), weight), x.values @ exact_weight(weight))


@pytest.mark.slow
def test_codes_beyond_2_to_the_31_words(device, rng):
    """All are 0, which is -128 steps, but for the last tile's columns."""
    inputs, outputs, last = 2**16, 2**17 + 16, rng.integers(256, size=(2**16, 16))
    codes = paddle.zeros(tiles.codes_shape((inputs, outputs), 8), "int32")
    codes[-1:] = paddle.to_tensor(tiles.pack(last, 8))
    scales, x = paddle.full([1, outputs], 2.0**-12), frozen(rng.random((1, inputs)), "bfloat16")
    y = pk.weight_only_linear(
        x.tensor(), pk.QuantizedWeight((inputs, outputs), 8, None, codes, scales)
    )
    assert_close(y[:, -16:], x.values @ (last - 128) / 2**12)
    assert_close(y[:, :16], np.full((1, 16), -x.values.sum() / 32))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda w, x: pk.quantize_weight(x, 3), ValueError, "bits must be 4 or 8"),
        (lambda w, x: pk.quantize_weight(x, 4, 48), ValueError, "group_size must be 32, 64"),
        (lambda w, x: pk.quantize_weight(x[0]), ValueError, "weight must have 2 axes"),
        (lambda w, x: pk.quantize_weight(x.astype("int32")), ValueError, "weight must be float32"),
        (lambda w, x: pk.weight_only_linear(x, x), TypeError, "must be a QuantizedWeight"),
        (lambda w, x: pk.weight_only_linear(x[:, 1:], w), ValueError, "last axis of 8"),
        (lambda w, x: pk.weight_only_linear(x, w, x[0, 1:]), ValueError, "bias must have shape"),
        (lambda w, x: pk.weight_only_linear(x, w, None, "tanh"), ValueError, "activation must"),
    ],
)
def test_bad_arguments(cpu, call, error, message):
    x = paddle.ones([8, 8])
    with pytest.raises(error, match=message):
        call(pk.quantize_weight(x), x)


def test_fp32_on_the_gpu_names_the_remedy(gpu):
    x = paddle.ones([8, 8])
    with pytest.raises(ValueError, match="use half precision or AMP"):
        pk.weight_only_linear(x, pk.quantize_weight(x))


def threaded_product(rng, monkeypatch, tokens=8):
    monkeypatch.setenv("PADDLE_KERNELS_NUM_THREADS", "3")
    weight = pk.quantize_weight(frozen(rng.standard_normal((1024, 1024))).tensor())
    x = frozen(rng.standard_normal((tokens, 1024))).tensor()
    return lambda: pk.weight_only_linear(x, weight)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_threads_survive_a_fork(cpu, rng, monkeypatch):
    product = threaded_product(rng, monkeypatch)
    expected = product().numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(product().numpy(), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_callers_on_several_threads(cpu, rng, monkeypatch):
    product = threaded_product(rng, monkeypatch)
    expected = product()
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(lambda _: product(), range(200)):
            assert_equal(result, expected)


def test_other_python_threads_run_meanwhile(cpu, rng, monkeypatch):
    product, ticks, is_done = threaded_product(rng, monkeypatch, 512), [], threading.Event()

    def tick():
        while not is_done.wait(1e-4):
            ticks.append(None)

    interval, other = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(100)  # Only a release of the GIL lets it in.
    try:
        other.start()
        before = len(ticks)
        assert any(product() is not None and len(ticks) > before for _ in range(100))
    finally:
        is_done.set()
        sys.setswitchinterval(interval)
        other.join()
