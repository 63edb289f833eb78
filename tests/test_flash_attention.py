"""flash_attention and flash_attention_varlen. The generic and random tests cover them too."""

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.comparison import compare
from tests.operators import BY_NAME, cotangents_for, results_of
from tests.support import (
    Input,
    assert_close,
    assert_equal,
    check,
    peak_bytes,
    tensors,
    to_numpy,
)

ROWS, PACKED = BY_NAME["flash_attention"], BY_NAME["flash_attention_varlen"]


def qkv(rng, dtype, queries, keys, heads=(4, 2), sizes=(64, 64), batch=(2,)):
    return {
        "q": Input(rng.standard_normal((*batch, queries, heads[0], sizes[0])), dtype),
        "k": Input(rng.standard_normal((*batch, keys, heads[1], sizes[0])), dtype),
        "v": Input(rng.standard_normal((*batch, keys, heads[1], sizes[1])), dtype),
    }


def integers(values):
    return Input(np.asarray(values), "int32", frozen=True)


def packed(rng, dtype, queries, keys, padding=0, **options):
    inputs = qkv(rng, dtype, sum(queries) + padding, sum(keys) + padding, batch=(), **options)
    starts = {"cu_seqlens_q": np.cumsum([0, *queries]), "cu_seqlens_k": np.cumsum([0, *keys])}
    return inputs | {name: integers(values) for name, values in starts.items()}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(1, 1), (65, 63), (128, 128), (70, 300), (385, 129)])
def test_lengths(kernel, precise, rng, queries, keys, causal):
    compare(ROWS, qkv(rng, precise, queries, keys) | {"causal": causal, "return_lse": True}, rng)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (7, 13), (64, 64), (80, 80), (128, 128), (192, 128), (64, 200), (256, 256)]
)
def test_head_sizes(kernel, rng, sizes, dtype):
    compare(ROWS, qkv(rng, dtype, 150, 200, (2, 1), sizes, (1,)) | {"causal": True}, rng)


@pytest.mark.parametrize("queries, heads", [(1, (8, 2)), (1, (3, 3)), (4, (6, 2)), (5, (48, 1))])
@pytest.mark.parametrize("window", [None, (700, 0)])
def test_decoding(kernel, precise, rng, queries, heads, window):
    inputs = qkv(rng, precise, queries, 2100, heads, (32, 32), (3,))
    options = {"key_lengths": integers([2100, 3, 1111]), "causal": True, "window": window}
    compare(ROWS, inputs | options | {"return_lse": True}, rng)


@pytest.mark.parametrize("queries", [1, 130])
def test_more_rows_than_multiprocessors(kernel, precise, rng, queries):
    """Decoding then merges inside a thread block, and a long tile's successor may see nothing."""
    keys = 600 if queries == 1 else 140
    inputs = qkv(rng, precise, queries, keys, (2, 1), (16, 16), (110,))
    lengths = integers(rng.choice([0, 5, keys // 2, keys], 110))
    compare(ROWS, inputs | {"key_lengths": lengths, "causal": True, "return_lse": True}, rng)


def test_later_tokens_change_no_bit_of_earlier_ones(kernel, precise, rng):
    inputs = qkv(rng, precise, 400, 400)
    q = inputs["q"].values.copy()
    q[:, 389:] *= 30
    plain = pk.flash_attention(**tensors(inputs), causal=True)
    peaked = pk.flash_attention(**tensors(inputs | {"q": Input(q, precise)}), causal=True)
    assert_equal(peaked[:, :389], plain[:, :389])


def test_causal_aligns_to_the_last_key(kernel, precise, rng):
    q, k, v = tensors(qkv(rng, precise, 40, 40)).values()
    whole = pk.flash_attention(q, k, v, causal=True)
    assert_close(pk.flash_attention(q[:, -3:], k, v, causal=True), whole[:, -3:])
    out, lse = pk.flash_attention(q, k[:, :30], v[:, :30], causal=True, return_lse=True)
    assert not to_numpy(out)[:, :10].any() and (to_numpy(lse)[..., :10] == -np.inf).all()
    assert_equal(out[:, 10, ::2], v[:, 0])


@pytest.mark.parametrize("window", [(0, 0), (3, 0), (None, 5), (130, -1), (64, 64), (2**40, 2**40)])
@pytest.mark.parametrize("causal", [False, True])
def test_window(kernel, precise, rng, window, causal):
    inputs = qkv(rng, precise, 270, 330, (2, 1), batch=(1,))
    compare(ROWS, inputs | {"window": window, "causal": causal}, rng)


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_unused_cache_is_not_read(kernel, precise, rng, queries, poison, deterministic):
    lengths = [0, 1, 131, 600]
    inputs = qkv(rng, precise, queries, 600, batch=(4,)) | {"key_lengths": integers(lengths)}
    inputs["mask"] = Input(rng.standard_normal((4, 1, 1, 600)), frozen=True)
    cotangents = cotangents_for(ROWS, inputs, rng)
    expected = results_of(ROWS, inputs, cotangents)
    for row, length in enumerate(lengths):
        inputs["k"].values[row, length:] = inputs["v"].values[row, length:] = poison
        inputs["mask"].values[row, ..., length:] = poison
    for key, result in results_of(ROWS, inputs, cotangents).items():
        assert_equal(result, expected[key], key)
    assert not to_numpy(expected["gradient of k"])[2, 131:].any()


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("hiding", [False, -np.inf, np.finfo("float32").min, -1e9])
def test_left_padding(kernel, precise, rng, queries, hiding):
    keeps = np.arange(300) >= np.array([170, 300]).reshape(2, 1, 1, 1)
    mask = (
        Input(keeps, "bool", frozen=True)
        if hiding is False
        else Input(np.where(keeps, 0, hiding), frozen=True)
    )
    inputs = qkv(rng, precise, queries, 300) | {"mask": mask, "causal": True}
    compare(ROWS, inputs | {"return_lse": True}, rng)
    assert not to_numpy(pk.flash_attention(**tensors(inputs)))[1].any()


@pytest.mark.parametrize("shape", [(4, 1, 140), (2, 4, 70, 140), (70, 140), (2, 1, 70, 1)])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_learned_mask(kernel, precise, rng, shape, softcap):
    options = {"mask": Input(rng.standard_normal(shape)), "softcap": softcap, "return_lse": True}
    compare(ROWS, qkv(rng, precise, 70, 140) | options | {"causal": True}, rng)


@pytest.mark.parametrize("queries, window", [(400, None), (400, (90, 0)), (2, None)])
def test_documents_as_a_flashmask(kernel, precise, rng, queries, window):
    ends = np.repeat([130, 131, 300, 400], [130, 1, 169, 100]).reshape(1, 1, -1, 1) - 400 + queries
    options = {"startend_row_indices": integers(ends), "causal": True, "window": window}
    compare(ROWS, qkv(rng, precise, queries, 400) | options, rng)


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e5])
def test_softcap(kernel, precise, rng, softcap):
    compare(ROWS, qkv(rng, precise, 70, 90) | {"softcap": softcap, "scale": 0.3}, rng)


def test_scores_far_from_zero(kernel, precise, rng):
    starts, slopes = np.array([[-900, 700, 0, 0], [0.1, -0.1, 0.05, 0]]).reshape(2, 4, 1, 1)
    terms = starts + slopes * np.arange(200)
    inputs = qkv(rng, precise, 5, 200) | {"mask": Input(terms, frozen=True), "return_lse": True}
    inputs["k"].frozen = precise != "float32"  # A few keys have all the gradient, and its rounding.
    check(pk.flash_attention, pk.flash_attention_ref, inputs, rng, 2**-8)


def test_blocks_merge_by_their_lse(kernel, precise, rng):
    def merged(q, k, v):
        parts = [
            pk.flash_attention(q, k[:, own], v[:, own], return_lse=True)
            for own in (slice(50), slice(50, 90))
        ]
        lse = (parts[0][1].exp() + parts[1][1].exp()).log()
        shares = [(own - lse).exp().transpose([0, 2, 1]).unsqueeze(3) for _, own in parts]
        return sum(
            share * out.astype("float32") for share, (out, _) in zip(shares, parts, strict=True)
        )

    tolerance = 2e-5 if precise == "float32" else 2**-8
    check(merged, pk.flash_attention_ref, qkv(rng, precise, 30, 90), rng, tolerance)


@pytest.mark.parametrize(
    "queries, keys, padding",
    [
        ((130, 0, 1, 257, 64), (130, 0, 1, 257, 64), 0),
        ((5, 140, 9), (200, 30, 0), 77),
        ((1,) * 4, (900, 1, 300, 1200), 0),
        ((), (), 5),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(kernel, precise, rng, queries, keys, padding, causal):
    inputs = packed(rng, precise, queries, keys, padding)
    compare(PACKED, inputs | {"causal": causal, "return_lse": True}, rng)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_nan_stays_in_its_packed_sequence(kernel, precise, rng, size, deterministic):
    inputs = packed(rng, precise, (70, 3, 140), (70, 3, 140), 9, sizes=(size, size))
    cotangents = cotangents_for(PACKED, inputs, rng)
    expected = results_of(PACKED, inputs, cotangents)
    for given in (*map(inputs.get, "qkv"), *cotangents):
        given.values[70:73] = given.values[213:] = np.nan
    for key, result in results_of(PACKED, inputs, cotangents).items():
        values = to_numpy(result)
        assert np.isnan(values[70:73]).all(), key
        values[70:73] = to_numpy(expected[key])[70:73]
        assert np.array_equal(values, to_numpy(expected[key])), key


def test_masked_nan_does_not_spread_on_the_cpu(cpu, rng):
    inputs = qkv(rng, "float32", 40, 40) | {"mask": Input(np.arange(40) != 7, "bool", frozen=True)}
    cotangents = cotangents_for(ROWS, inputs, rng)
    expected = results_of(ROWS, inputs, cotangents)
    inputs["k"].values[:, 7] = inputs["v"].values[:, 7] = np.nan
    for key, result in results_of(ROWS, inputs, cotangents).items():
        assert_close(result, expected[key], key)


def test_fused_qkv_is_read_in_place_and_memory_is_linear(kernel, precise, rng):
    peaks = []
    for length in (1024, 2048):
        fused = Input(rng.standard_normal((2, length, 3, 2, 64)), precise).tensor()
        q, k, v = (fused[:, :, index] for index in range(3))
        dout = Input(rng.standard_normal(q.shape), precise).tensor()
        with peak_bytes() as forward:
            out = pk.flash_attention(q, k, v, causal=True, window=(300, 0))
        with peak_bytes() as backward:
            paddle.grad([out], [q, k, v], [dout])
        peaks.append(backward.value)
    assert peaks[1] < 2.1 * peaks[0]
    # The GPU may hold split results in fp32.
    assert kernel != "cpu" or forward.value < 1.5 * to_numpy(out).size * out.element_size()


def test_amp_casts_float32(gpu, rng):
    inputs = qkv(rng, "bfloat16", 20, 30)
    wide = {name: Input(given.values) for name, given in inputs.items()}
    with pytest.raises(ValueError, match=r"q must be float16 or bfloat16 on the GPU.*AMP"):
        pk.flash_attention(**tensors(wide))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        out = pk.flash_attention(**tensors(wide))
    assert_equal(out, pk.flash_attention(**tensors(inputs)))


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"scale": 0.0}, ValueError, "scale must be positive and finite, got 0"),
        ({"scale": np.nan}, ValueError, "scale must be positive and finite, got nan"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"dropout": 1.0}, ValueError, r"dropout must be in \[0, 1\), got 1"),
        ({"window": 4}, TypeError, "window must be two integers, got 4"),
        ({"window": (1.5, 0)}, TypeError, "window must be two integers"),
        ({"window": (-2, 0)}, ValueError, "each side of window must be -1 or more"),
        ({"k": Input(np.ones((2, 6, 3, 64)))}, ValueError, "heads of k must divide q's 4, got 3"),
        ({"v": Input(np.ones((2, 5, 2, 64)))}, ValueError, r"v must have shape \[2, 6, 2, 64\]"),
        ({"v": Input(np.ones((2, 6, 2, 64)), "float16")}, ValueError, "v must be float32"),
        ({"mask": Input(np.ones((2, 5, 6)))}, ValueError, r"broadcast to \[2, 4, 5, 6\]"),
        ({"mask": integers(np.ones((5, 6)))}, ValueError, "mask must be bool"),
        ({"key_lengths": integers([6, 7])}, ValueError, "from 0 to 6, got 7 at index 1"),
        ({"key_lengths": integers([-1, 2])}, ValueError, "from 0 to 6, got -1 at index 0"),
        ({"startend_row_indices": integers(np.ones((2, 1, 6, 1)))}, ValueError, "2 or 4 columns"),
        (
            {"startend_row_indices": integers(np.ones((2, 1, 6, 4))), "window": (1, 1)},
            ValueError,
            "with a window",
        ),
    ],
)
def test_bad_arguments(cpu, rng, options, error, message):
    with pytest.raises(error, match=f"flash_attention: .*{message}"):
        pk.flash_attention(**tensors(qkv(rng, "float32", 5, 6) | options))


@pytest.mark.parametrize("starts", [[1, 4, 9], [0, 5, 4], [0, 4, 10], [0, -1, 9]])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_starts_raise_on_the_cpu_and_give_nan_on_the_gpu(kernel, precise, rng, name, starts):
    arguments = tensors(packed(rng, precise, (4, 5), (4, 5)) | {name: integers(starts)})
    if kernel == "cpu":
        with pytest.raises(ValueError, match=f"{name} must ascend from 0 to at most 9"):
            pk.flash_attention_varlen(**arguments)
    else:
        assert np.isnan(to_numpy(pk.flash_attention_varlen(**arguments))).all()


def test_bad_key_lengths_give_nan_on_the_gpu(gpu, rng):
    inputs = qkv(rng, "float16", 1, 900, batch=(3,)) | {"key_lengths": integers([-1, 5, 901])}
    rows = np.isnan(to_numpy(pk.flash_attention(**tensors(inputs)))).mean((1, 2, 3))
    assert rows.tolist() == [1, 0, 1]
