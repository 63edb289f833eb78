import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.support import DTYPES, Input, assert_close, assert_equal, check, to_numpy

ANGLES = pk.rotary_embedding, pk.rotary_embedding_ref
CACHED = pk.rotary_embedding_cached, pk.rotary_embedding_cached_ref


def table(rng, shape, dtype="float32", layout="first"):
    """Partners get different values, as the formula allows."""
    return Input(rng.uniform(-4, 4, shape), dtype, layout, frozen=True)


def on_pair(function):
    return lambda q, k, **others: function((q, k), **others)


def usual_angles(length, rotary, base):
    rates = base ** -np.arange(0, 1, 2 / rotary)
    return Input(np.arange(length)[:, None] * np.tile(rates, 2), frozen=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_reference_against_complex_numbers(cpu, rng, interleaved):
    t, angles = rng.standard_normal((5, 2, 3, 10)), rng.uniform(-4, 4, (5, 1, 1, 4))
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turned, expected = (t[..., real] + 1j * t[..., imaginary]) * np.exp(1j * angles), t.copy()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    freqs = angles.repeat(2, 3) if interleaved else np.tile(angles, 2)
    actual = ANGLES[1](paddle.to_tensor(t), paddle.to_tensor(freqs), interleaved=interleaved)
    assert_close(actual, expected, tolerance=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "features, rotary",
    [(128, 128), (64, 16), (88, 32), (80, 20), (10, 6), (7, 2), (2, 2), (520, 512)],
)
def test_head_sizes(device, rng, dtype, interleaved, features, rotary):
    inputs = {
        "t": Input(rng.standard_normal((7, 3, 5, features)), dtype),
        "interleaved": interleaved,
    }
    check(*ANGLES, inputs | {"freqs": table(rng, (7, 1, 1, rotary))}, rng)
    for table_dtype in {"float32", dtype}:
        tables = {name: table(rng, (9, rotary), table_dtype) for name in ("cos", "sin")}
        check(*CACHED, inputs | tables, rng)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize(
    "ids, index_dtype",
    [(None, None), ((3, 6), "int64"), ((1, 6), "int32"), ((6,), "int32")],
    ids=str,
)
@pytest.mark.parametrize("heads", [(8, 2), (1, 5), (33, 1)], ids=str)
def test_pair_with_position_ids(device, rng, layout, ids, index_dtype, heads):
    tokens = (6, 3) if layout == "sbhd" else (3, 6)
    q, k = (Input(rng.standard_normal((*tokens, count, 32)), "bfloat16") for count in heads)
    inputs = {"q": q, "k": k, "freqs": table(rng, (1, 50, 1, 16)), "layout": layout}
    if ids:
        inputs["position_ids"] = Input(rng.integers(0, 50, ids), index_dtype)
    check(*map(on_pair, ANGLES), inputs, rng)


@pytest.mark.parametrize("layout", ["last", "first+offset", "first+gaps"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_any_strides(device, rng, layout, interleaved):
    t = Input(rng.standard_normal((5, 2, 3, 32)), "float16", layout)
    tables = {"cos": table(rng, (5, 32), layout=layout), "sin": table(rng, (5, 32))}
    check(*CACHED, {"t": t, **tables, "interleaved": interleaved}, rng)


def test_slices_of_a_fused_projection_and_transposed_output(device, rng):
    qkv, freqs = (
        Input(rng.standard_normal((5, 2, 3, 96)), "float16").tensor(),
        table(rng, (5, 32)).tensor(),
    )
    q, k = qkv[..., :32], qkv[..., 32:64]
    for view, y in zip(
        (q, k), pk.rotary_embedding((q, k), freqs, transpose_output=True), strict=True
    ):
        assert y.strides == [96, 480, 32, 1]
        assert_equal(y, pk.rotary_embedding(view.clone(), freqs))


@pytest.mark.parametrize("length", [1, 8192, 131072])
def test_long_sequences_are_rounded_once(device, rng, length):
    t = Input(rng.standard_normal((length, 1, 1, 48)), "bfloat16")
    t.values[0, 0, 0, -2:] = -0.0, np.inf
    freqs = usual_angles(length, 32, 500000.0)
    y = to_numpy(pk.rotary_embedding(t.tensor(), freqs.tensor()))[:, 0, 0]
    x = t.values[:, 0, 0]
    turned = (x[:, :16] + 1j * x[:, 16:32]) * np.exp(1j * freqs.values[:, :16])
    exact = np.concatenate([turned.real, turned.imag], 1)
    half_a_step = 2 ** (np.floor(np.log2(np.abs(exact))) - 8)
    assert (np.abs(y[:, :32] - exact) <= half_a_step + 1e-5).all()
    assert y[:, 32:].tobytes() == x[:, 32:].tobytes()


def test_fp32_at_a_million_positions(device, rng):
    freqs = Input(rng.uniform(-1e6, 1e6, (300, 16)), frozen=True)
    check(*ANGLES, {"t": Input(rng.standard_normal((300, 1, 2, 16))), "freqs": freqs}, rng, 2e-6)


@pytest.mark.parametrize("shape", [(1, 65537, 1, 2), (1, 1, 65537, 2)], ids=str)
def test_more_than_65535_of_each_axis(device, rng, shape):
    check(*ANGLES, {"t": Input(rng.standard_normal(shape)), "freqs": table(rng, (1, 2))}, rng)


def test_position_outside_the_table_gives_nan(device, rng):
    t, ids = Input(rng.standard_normal((4, 1, 2, 16))), Input([0, -1, 2**40, 3], "int64")
    y = to_numpy(
        pk.rotary_embedding(t.tensor(), table(rng, (4, 8)).tensor(), position_ids=ids.tensor())
    )
    assert np.isnan(y[1:3, ..., :8]).all() and np.isfinite(y[[0, 3]]).all()
    assert np.array_equal(y[..., 8:], t.values[..., 8:])


def test_bad_arguments(device):
    def ones(*shape, dtype="float32"):
        return Input(np.ones(shape), dtype).tensor()

    t, freqs = ones(5, 2, 3, 8), ones(5, 8)
    for arguments, options, message in [
        ((t[0], freqs), {}, "t must have 4 axes"),
        ((t, ones(4, 8)), {}, "freqs must have at least 5 positions, got 4"),
        (
            (t, ones(5, 3)),
            {},
            "the last axis of freqs must be even and at most the head size, 8, got 3",
        ),
        ((t, ones(5, 2, 1, 8)), {}, r"freqs must be \(positions, rotary\)"),
        (((t, ones(5, 1, 3, 8)), freqs), {}, r"k must have shape \[5, 2, 3, 8\]"),
        (((t, t, t), freqs), {}, "t must be a tensor or a pair"),
        ((t, freqs), {"layout": "bhsd"}, "layout must be"),
        (
            (t, freqs),
            {"position_ids": ones(5, 2, dtype="int64")},
            r"position_ids must have shape \[2, 5\]",
        ),
    ]:
        with pytest.raises(ValueError, match=f"rotary_embedding: {message}"):
            pk.rotary_embedding(*arguments, **options)
    with pytest.raises(ValueError, match=r"sin must have shape \[5, 8\], got \[5, 4\]"):
        pk.rotary_embedding_cached(t, freqs, ones(5, 4))
    with pytest.raises(TypeError, match="sin must be a tensor, got NoneType"):
        pk.rotary_embedding_cached(t, freqs, None)
