"""Offsets past 32 bits: the last rows of a huge tensor equal the same rows run alone."""

import causal_conv1d_cuda_pd as conv
import fused_softmax
import numpy as np
import paddle
import pytest
import selective_scan_cuda_pd as scan

import fused_ln
import paddle_bwd_ops
import paddle_kernels as pk
from tests import cases
from tests.support import LAYOUTS, Input, assert_close, assert_equal, tensors

pytestmark = pytest.mark.slow
SEQUENCES = (1025, 1024, 4096)


def huge_and_tail(rng, shape, layout="first"):
    """A bf16 tensor whose last row differs from all the others, and a copy of that row."""
    order = [0, 2, 1] if layout == "last" else list(range(len(shape)))
    rows = Input(rng.standard_normal((2, *shape[1:])).transpose(order), "bfloat16").tensor().numpy()
    values = np.empty((shape[0], *rows.shape[1:]), rows.dtype)
    values[:-1], values[-1] = rows
    return paddle.to_tensor(values).transpose(order), paddle.to_tensor(rows[1:]).transpose(order)


def tail(tensor):
    return tensor[-1:].clone()


def test_norm(device, rng):
    x, _ = huge_and_tail(rng, (599200, 7168))
    last = x[-4096:].clone()  # Fewer rows would get another kernel, which rounds differently.
    scale = Input(rng.uniform(0.5, 1.5, 7168), "bfloat16", frozen=True).tensor()
    y, invvar = fused_ln.fused_rms_norm(x, scale, 1e-5)
    alone, invvar_alone = fused_ln.fused_rms_norm(last, scale, 1e-5)
    assert_equal(tail(y), tail(alone))
    del y
    dx, _ = fused_ln.fused_rms_norm_grad_func(x, scale, invvar, x, 1e-5)
    dx_alone, _ = fused_ln.fused_rms_norm_grad_func(last, scale, invvar_alone, last, 1e-5)
    assert_equal(tail(dx), tail(dx_alone))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conv(device, rng, layout):
    _, weight, bias, _ = tensors(cases.conv(rng, (1, SEQUENCES[1], 1))).values()

    def run(x):
        out = tail(conv.causal_conv1d_fwd(x, weight, bias, None, None, None, True))
        dx = conv.causal_conv1d_bwd(x, weight, bias, x, None, None, None, None, False, True)[0]
        return out, tail(dx)

    for pair in zip(*map(run, huge_and_tail(rng, SEQUENCES, layout)), strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scan(device, rng, layout):
    A = cases.decay_rates(rng, (SEQUENCES[1], 16)).tensor()

    def run(u):
        inputs = (u, u, A, u[:, :16], u[:, 16:32], None, None, None)
        out = tail(scan.fwd(*inputs, True)[0])
        du, ddelta, _, dB, dC, _, _ = scan.bwd(*inputs, u, None, None, None, True, False)
        return out, *map(tail, (du, ddelta, dB, dC))

    # A single row is cut into segments, which rounds differently.
    for pair in zip(*map(run, huge_and_tail(rng, SEQUENCES, layout)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("sm", [None, "80"])
def test_attention(gpu, rng, monkeypatch, sm):
    if sm:
        monkeypatch.setenv("PADDLE_KERNELS_ATTENTION_SM", sm)

    def run(x):
        lse = Input(np.full((x.shape[0], 256, 128), 12.0)).tensor()
        gradients = paddle_bwd_ops.flash_attn_bwd(x, x, x, x, lse, None, None, x, 0.0, True)
        return list(map(tail, [*gradients, pk.flash_attention(x, x, x, causal=True)]))

    for pair in zip(*map(run, huge_and_tail(rng, (1025, 128, 256, 128))), strict=True):
        assert_equal(*pair)


def test_mamba2(gpu, rng):
    A = Input(-rng.uniform(0.1, 1, 32), frozen=True).tensor()

    def run(x):
        x.stop_gradient = False
        given = x.detach()
        selection = given[:, :, :1, :16]
        y = pk.mamba_chunk_scan_combined(x, given[..., 0], A, selection, selection, 256)
        return tail(y), tail(paddle.grad([y], [x], [given])[0])

    for pair in zip(*map(run, huge_and_tail(rng, (1025, 1024, 32, 128))), strict=True):
        assert_equal(*pair)


def test_gated_and_loss(device, rng):
    def run(x):
        x.stop_gradient = False
        labels = paddle.full(x.shape[:2], 7, "int64")
        outputs = pk.swiglu(x), pk.cross_entropy(x, labels, reduction="none")
        return [tail(t) for y in outputs for t in (y, *paddle.grad([y], [x], [y.detach()]))]

    for pair in zip(*map(run, huge_and_tail(rng, SEQUENCES)), strict=True):
        assert_equal(*pair)


def test_experts(device, rng):
    """Many rows with small weights, and then the last of many large weights."""

    def run(x, weights, expert):
        x.stop_gradient = False
        experts = paddle.full([*x.shape[:-1], 1], expert, "int32")
        y = pk.moe_mlp(x, experts, x[..., :1], weights, weights, weights.transpose([0, 2, 1]))
        return tail(y), tail(paddle.grad([y], [x], [y.detach()])[0])

    narrow = Input(rng.standard_normal((1, 4096, 8)) / 64, "bfloat16", frozen=True).tensor()
    for pair in zip(*(run(x, narrow, 0) for x in huge_and_tail(rng, SEQUENCES)), strict=True):
        assert_equal(*pair)
    x = Input(rng.standard_normal((3, 1024)) / 32, "bfloat16").tensor()
    for pair in zip(*(run(x, w, len(w) - 1) for w in huge_and_tail(rng, SEQUENCES)), strict=True):
        assert_equal(*pair)


def test_softmax(device, rng):
    def run(x):
        y = fused_softmax.forward(x, None, 0.5, True)
        return tail(y), tail(fused_softmax.backward(x, y, 0.5, True))

    for pair in zip(*map(run, huge_and_tail(rng, SEQUENCES)), strict=True):
        assert_equal(*pair)


def test_rope(device, rng):
    freqs = Input(rng.uniform(-4, 4, (1024, 128))).tensor()
    with paddle.no_grad():
        both = huge_and_tail(rng, (1025, 1024, 32, 128))
        assert_equal(*(tail(pk.rotary_embedding(t, freqs, layout="bshd")) for t in both))
