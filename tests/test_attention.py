import ctypes
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_bwd_ops as ops
from tests.attention_case import Attention, no_seed
from tests.support import (
    DTYPES,
    GPU_KERNELS,
    Input,
    assert_close,
    assert_equal,
    paddle_can,
    peak_bytes,
    to_numpy,
)


def dense(arguments, causal=False, mask=None, dropout=0.0):
    qkv, saved, dout = arguments
    return ops.flash_attn_bwd(*qkv, *saved, mask, dout, dropout, causal)


def flashmask(arguments, bounds, causal, dropout=0.0):
    qkv, saved, dout = arguments
    return ops.flashmask_attn_bwd(*qkv, bounds.tensor(), *saved, dout, dropout, causal)


def hidden_by(case, bounds, causal):
    values = bounds.values.repeat(case.q.values.shape[2] // bounds.values.shape[1], axis=1)
    i, s = case.i, np.moveaxis(values[:, :, None], -1, 0)
    return {
        (True, 1): lambda: (i < case.j) | (i >= s[0]),
        (True, 2): lambda: (i < case.j) | ((s[0] <= i) & (i < s[1])),
        (False, 2): lambda: (i >= s[0]) | (i < s[1]),
        (False, 4): lambda: ((s[0] <= i) & (i < s[1])) | ((s[2] <= i) & (i < s[3])),
    }[causal, len(s)]()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "queries, keys, key_heads, size",
    [
        (13, 13, 4, 16),
        (6, 20, 2, 16),
        (20, 6, 1, 16),
        (3, 300, 2, 64),
        (300, 130, 1, 64),
        (129, 400, 4, 128),
        (256, 256, 2, 128),
        (200, 170, 2, 256),
    ],
)
def test_lengths_and_heads(kernel, rng, dtype, causal, queries, keys, key_heads, size):
    if kernel != "cpu" and dtype == "float32":
        pytest.skip("fp32 is for the CPU")
    case = Attention(rng, dtype, queries, keys, key_heads, size)
    case.solve(causal & (case.i < case.j))
    case.check(dense(case.arguments(padded_lse=key_heads == 2), causal))


@pytest.mark.parametrize("size", range(8, 257, 8))
def test_every_head_size(kernel, rng, size):
    case = Attention(rng, ["bfloat16", "float16"][size // 8 % 2], 70, 140, 1, size, 1, 2)
    case.check(dense(case.solve(False).arguments()))


@pytest.mark.parametrize("size", [32, 72])
@pytest.mark.parametrize("in_order", [False, True])
def test_more_jobs_than_the_gpu_runs_at_once(kernel, precise, rng, size, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    case = Attention(rng, precise, 70, 70, 20, size, batch=15, heads=40)
    case.check(dense(case.solve(case.i < case.j).arguments(), causal=True))


def test_more_than_65535_batch_rows(kernel, precise, rng):
    case = Attention(rng, precise, 2, 9, 1, 8, batch=65537, heads=1).solve(False)
    case.check(dense(case.arguments()))


@pytest.mark.parametrize("size", [64, 128])
def test_views(kernel, precise, rng, size):
    case = Attention(rng, precise, 150, 200, 4, size)
    case.v.values[1] = case.v.values[0]
    case.solve(False)

    def second_half(value, axis=1):
        padded = np.concatenate([np.full_like(value.values, np.nan), value.values], axis)
        return Input(padded, value.dtype).tensor()[(*[slice(None)] * axis, slice(150, None))]

    k = Input(case.k.values.swapaxes(1, 2), precise).tensor().transpose([0, 2, 1, 3])
    v = case.v.tensor()
    v = v.as_strided(v.shape, [0, *v.strides[1:]])
    saved = [second_half(case.out), second_half(case.lse, 2), no_seed()]
    case.check(dense(([second_half(case.q), k, v], saved, second_half(case.dout))))


def test_views_are_not_copied(gpu):
    whole = Input(np.zeros((2, 2048, 4, 128)), "float16").tensor()
    lse, allocated = Input(np.zeros((2, 4, 1024))).tensor(), []
    for x in (whole[:, 1024:].clone(), whole[:, 1024:]):
        with peak_bytes() as peak:
            dense(([x, x, x], [x, lse, no_seed()], x))
        allocated.append(peak.value)
    assert 0 < allocated[1] < allocated[0] + 2**20


@pytest.mark.parametrize("layout", ["last", "first+offset", "first+gaps"])
def test_features_that_are_not_dense_and_aligned(kernel, precise, rng, layout):
    case = Attention(rng, precise).solve(False)
    for value in (case.q, case.k, case.v, case.out, case.dout):
        value.layout = layout
    case.dout.dtype = "float32"
    case.check(dense(case.arguments()))


@pytest.mark.parametrize(
    "shape, dtype, layout",
    [
        ((2, 4, 300, 270), "float16", "first"),
        ((1, 1, 300, 270), "float32", "last"),
        ((2, 1, 1, 1, 270), "bfloat16", "first+gaps"),
    ],
    ids=str,
)
def test_additive_mask(kernel, precise, rng, shape, dtype, layout):
    terms = np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))
    mask = Input(terms, dtype, layout)
    mask.values[0, 0, 0] = -np.inf
    values = mask.values.reshape(-1, *shape[-3:])
    case = Attention(rng, precise, 300, 270).solve(np.isinf(values), values)
    case.check(dense(case.arguments(), mask=mask.tensor()))


@pytest.mark.parametrize("causal, size", [(False, 64), (True, 128), (False, 136)])
@pytest.mark.parametrize("lowest", [-np.inf, -1e9])
def test_additive_mask_in_blocks(kernel, precise, rng, causal, size, lowest):
    case = Attention(rng, precise, 700, 500, 1, size, heads=2)
    hidden = (rng.random((2, 1, 6, 4)) < 0.5)[:, :, case.i // 128, case.j // 128]
    hidden[0, :, 200:] |= case.j >= 0
    case.solve(hidden | (causal & (case.i < case.j)))
    case.lse.values[np.isinf(case.lse.values)] = lowest
    mask = Input(np.where(hidden, lowest, 0), "bfloat16")
    case.check(dense(case.arguments(), causal, mask.tensor()))


@pytest.mark.parametrize("causal, columns", [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize(
    "heads, index_dtype, run, size",
    [(1, "int32", 1, 16), (4, "int64", 150, 64), (2, "int32", 256, 72)],
)
def test_flashmask(kernel, precise, rng, causal, columns, heads, index_dtype, run, size):
    """Runs of keys share their bounds, so that whole tiles are hidden."""
    case = Attention(rng, precise, 530, 400, size=size)
    bounds = Input(
        rng.integers(-9, 600, (2, heads, 400, columns))[:, :, case.j // run], index_dtype
    )
    case.solve(hidden_by(case, bounds, causal))
    case.check(flashmask(case.arguments(), bounds, causal))


@pytest.mark.parametrize("causal", [False, True])
def test_start_rows(kernel, rng, causal):
    case, starts = Attention(rng, "float16"), Input(rng.integers(3, 13, (2, 4, 13)), "int32")
    case.solve((case.i >= starts.values[:, :, None]) | (causal & (case.i < case.j)))
    qkv, saved, dout = case.arguments()
    case.check(
        ops.flash_attn_with_sparse_mask_bwd(*qkv, starts.tensor(), *saved, dout, 0.0, causal, 3)
    )


@pytest.mark.parametrize("as_terms", [False, True])
def test_hidden_tiles_are_not_read(kernel, precise, rng, as_terms):
    """Two documents. A product with the other's tiles would carry its NaN over."""
    case = Attention(rng, precise, 512, 512, size=64)
    bounds = Input(np.broadcast_to((case.j // 256 * 256 + 256)[:, None], (2, 1, 512, 1)), "int32")
    hidden = hidden_by(case, bounds, True)
    case.solve(hidden).dout.values[:, 256:] = np.nan
    if as_terms:
        results = dense(case.arguments(), mask=Input(np.where(hidden, -np.inf, 0)).tensor())
    else:
        results = flashmask(case.arguments(), bounds, True)
    for result in map(to_numpy, results):
        assert np.isfinite(result[:, :256]).all() and np.isnan(result[:, 256:]).all()


def test_one_key(kernel, precise, rng):
    case = Attention(rng, precise, 5, 1, 4).solve(False)
    dq, dk, dv = dense(case.arguments())
    # Tensor cores add in another order than the pass that finds dout . out.
    noise = 0 if kernel == "cpu" else 1e-4
    assert np.abs(to_numpy(dq)).max() <= noise and np.abs(to_numpy(dk)).max() <= noise
    assert_close(dv, case.dout.values.sum(1, keepdims=True))


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty(kernel, batch, queries, keys):
    q, k = (Input(np.ones((batch, n, 2, 16)), "float16").tensor() for n in (queries, keys))
    lse = Input(np.ones((batch, 2, queries))).tensor()
    for gradient, like in zip(dense(([q, k, k], [q, lse, no_seed()], q)), (q, k, k), strict=True):
        assert gradient.shape == like.shape and not to_numpy(gradient).any()


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("kernel", GPU_KERNELS, indirect=True)
def test_deterministic_flag(kernel, deterministic, rng, size):
    case = Attention(rng, "float16", 900, 900, 1, size, batch=1, heads=2)
    bounds = Input(rng.integers(0, 900, (1, 2, 8, 2))[:, :, case.j // 128], "int32")
    arguments = case.solve(hidden_by(case, bounds, True)).arguments()
    first = flashmask(arguments, bounds, True)
    case.check(first)
    for _ in range(20):
        for pair in zip(flashmask(arguments, bounds, True), first, strict=True):
            assert_equal(*pair)


def test_side_stream_and_cuda_graph(gpu, rng):
    from paddle.device.cuda.graphs import CUDAGraph

    case = Attention(rng, "float16", 200, 200, size=64).solve(False)
    qkv, saved, dout = case.arguments()
    paddle.device.synchronize()
    stream = paddle.device.Stream()
    with paddle.device.stream_guard(stream):
        gradients = dense((qkv, saved, dout))
        stream.synchronize()
        case.check(gradients)

    later = Input(np.zeros(dout.shape), "float16").tensor()
    graph = CUDAGraph()
    graph.capture_begin()
    gradients = dense((qkv, saved, later))
    graph.capture_end()
    graph.replay()
    paddle.assign(dout, later)
    graph.replay()
    paddle.device.synchronize()
    case.check(gradients)
    graph.reset()


def test_bad_arguments(cpu, rng):
    arguments = Attention(rng, "float32").solve(False).arguments()
    with pytest.raises(ValueError, match="dropout must be 0 on the CPU"):
        dense(arguments, dropout=0.1)
    with pytest.raises(ValueError, match="must have 1 or 2 columns when causal, got 4"):
        flashmask(arguments, Input(np.zeros((2, 1, 13, 4)), "int32"), True)
    with pytest.raises(ValueError, match="out_grad must be a tensor, got None"):
        dense((*arguments[:2], None))


@pytest.mark.parametrize(
    "dtype, size, message",
    [
        ("float32", 16, "must be float16 or bfloat16 on the GPU"),
        ("float16", 12, "multiple of 8 up to 256 on the GPU, got 12"),
        ("float16", 264, "multiple of 8 up to 256 on the GPU, got 264"),
    ],
)
def test_limits_of_the_gpu_kernels(gpu, rng, dtype, size, message):
    with pytest.raises(ValueError, match=message):
        dense(Attention(rng, dtype, size=size).solve(False).arguments())


@pytest.mark.parametrize("queries", [100, 128, 300])
@pytest.mark.parametrize("layout", ["first", "first+offset"])
def test_lse_as_paddle_2_6_returns_it(kernel, precise, rng, queries, layout):
    case = Attention(rng, precise, queries, 70).solve(False)
    qkv, (out, lse, seed), dout = case.arguments(padded_lse=True)
    assert lse.shape[2] % 128 == 0
    case.check(dense((qkv, [out, Input(to_numpy(lse), layout=layout).tensor(), seed], dout)))


ADD_FLAG = """
#if __has_include("paddle/common/flags.h")
#include "paddle/common/flags.h"
#else
#include "paddle/phi/core/flags.h"
#endif
extern "C" int* version() {
  static int value = 2;
  void*& flag = (*phi::GetMutableExportedFlagInfoMap())["flash_attn_version"].value_ptr;
  return static_cast<int*>(flag = flag ? flag : &value);
}
"""


@pytest.fixture(scope="module")
def flash_attn_version(tmp_path_factory):
    """FLAGS_flash_attn_version, which only GPU builds of Paddle 3 have unless it is added."""
    library, root = tmp_path_factory.mktemp("flag") / "flag.so", Path(paddle.__file__).parent
    links = [
        f"-L{root}/libs",
        "-lcommon",
        "-lphi",
        f"-I{root}/include",
        f"-I{root}/include/third_party",
    ]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library, *links]
    subprocess.run(command, input=ADD_FLAG, text=True, check=True)
    find = ctypes.CDLL(str(library)).version
    find.restype = ctypes.POINTER(ctypes.c_int)
    return find().contents


def test_causal_alignment_under_flash_attention_3(kernel, precise, rng, flash_attn_version):
    square, oblong = (Attention(rng, precise, 13, keys) for keys in (13, 20))
    bounds = Input(np.full((2, 1, 20, 1), 13), "int32")
    before, flash_attn_version.value = flash_attn_version.value, 3
    try:
        square.check(dense(square.solve(square.i < square.j).arguments(), causal=True))
        arguments = oblong.solve(False).arguments()
        oblong.check(dense(arguments))
        for call in (lambda: dense(arguments, True), lambda: flashmask(arguments, bounds, True)):
            with pytest.raises(
                ValueError, match="causal needs as many queries as keys, got 13 and 20"
            ):
                call()
    finally:
        flash_attn_version.value = before


@pytest.mark.parametrize("queries, dropout", [(128, 0.3), (100, 0.0)])
def test_after_paddles_own_forward(gpu, deterministic, rng, queries, dropout):
    case = Attention(rng, "float16", queries, queries, 4)
    qkv, dout = [value.tensor() for value in (case.q, case.k, case.v)], case.dout.tensor()

    def forward():
        return paddle._C_ops.flash_attn(*qkv, None, None, dropout, True, False, False, "")

    if not paddle_can(forward):
        pytest.skip("this Paddle has no flash attention")
    out, _, lse, seed = forward()
    ours = dense((qkv, [out, lse, seed], dout), causal=True, dropout=dropout)
    for pair in zip(ours, paddle.grad([out], qkv, [dout]), strict=True):
        assert_close(*pair)


def test_flashmask_dropout_names_what_paddle_lacks(gpu, rng):
    if hasattr(paddle._C_ops, "flashmask_attention"):
        pytest.skip("this Paddle has FlashMask")
    arguments = Attention(rng, "float16").solve(False).arguments()
    with pytest.raises(ValueError, match="dropout needs Paddle's flashmask_attention_grad"):
        flashmask(arguments, Input(np.full((2, 1, 13, 1), 13), "int32"), True, dropout=0.1)
