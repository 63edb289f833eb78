"""The references, which every other test trusts, against scalar loops over the definitions."""

import numpy as np
import paddle

import paddle_kernels as pk
from tests import cases
from tests.support import assert_close, exact_tensors

EXACT = 1e-12


def silu(x):
    return x / (1 + np.exp(-x))


def test_norms(cpu, rng):
    inputs = cases.norm(rng, (3, 7))
    x, weight, bias = (inputs[name].values for name in ("x", "weight", "bias"))
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_close(pk.layer_norm_ref(**exact_tensors(inputs)), standard * weight + bias, "", EXACT)
    del inputs["bias"]
    expected = weight * x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5)
    assert_close(pk.rms_norm_ref(**exact_tensors(inputs)), expected, "", EXACT)


def test_conv(cpu, rng):
    inputs = cases.conv(rng, (2, 3, 9)) | cases.conv_states(rng, (2, 3), 4)
    known = np.concatenate([inputs["initial_states"].values, inputs["x"].values], 2)
    expected = np.zeros((2, 3, 9))
    for b, c, t in np.ndindex(expected.shape):
        expected[b, c, t] = known[b, c, t : t + 4] @ inputs["weight"].values[c]
    out, final = pk.causal_conv1d_ref(**exact_tensors(inputs))
    assert_close(out, silu(expected + inputs["bias"].values[:, None]), "", EXACT)
    assert_close(final, known[:, :, -3:], "", EXACT)


def test_scan(cpu, rng):
    for is_complex in (False, True):
        inputs = cases.scan(rng, (2, 4, 9), states=3, groups=2, is_complex=is_complex)
        u, delta, A, B, C, D, z, bias = (value.values for value in [*inputs.values()][:8])
        if is_complex:
            B, C = B[..., ::2] + 1j * B[..., 1::2], 2 * (C[..., ::2] + 1j * C[..., 1::2])
        expected = np.zeros(u.shape)
        for b, c in np.ndindex(2, 4):
            h = 0
            for t in range(9):
                dt = np.logaddexp(0, delta[b, c, t] + bias[c])
                h = np.exp(dt * A[c]) * h + dt * u[b, c, t] * B[b, c // 2, :, t]
                expected[b, c, t] = (C[b, c // 2, :, t] @ h).real + D[c] * u[b, c, t]
        assert_close(pk.selective_scan_ref(**exact_tensors(inputs)), expected * silu(z), "", EXACT)


def test_flash_attention(cpu, rng):
    q, k, v = (rng.standard_normal(s) for s in ((2, 5, 4, 3), (2, 7, 2, 3), (2, 7, 2, 6)))
    terms, lengths = rng.standard_normal((4, 1, 7)), np.array([7, 3])
    out, lse = np.zeros((2, 5, 4, 6)), np.full((2, 4, 5), -np.inf)
    for b, i, h in np.ndindex(2, 5, 4):
        aligned = i + lengths[b] - 5
        if seen := [j for j in range(lengths[b]) if aligned - 2 <= j <= aligned + 1]:
            scores = [1.5 * np.tanh(0.8 * q[b, i, h] @ k[b, j, h // 2] / 1.5) for j in seen]
            weights = np.exp(scores + terms[h, 0, seen])
            out[b, i, h] = weights @ v[b, seen, h // 2] / weights.sum()
            lse[b, h, i] = np.log(weights.sum())
    options = {"scale": 0.8, "softcap": 1.5, "window": (2, 1), "return_lse": True}
    options["key_lengths"] = paddle.to_tensor(lengths)
    given = map(paddle.to_tensor, (q, k, v))
    actual = pk.flash_attention_ref(*given, mask=paddle.to_tensor(terms), **options)
    for pair in zip(actual, (out, lse), strict=True):
        assert_close(*pair, "", EXACT)

    given = map(paddle.to_tensor, [*map(np.concatenate, (q, k, v)), [0, 5, 10], [0, 7, 14]])
    actual = pk.flash_attention_varlen_ref(
        *given, mask=paddle.to_tensor(np.tile(terms, 2)), **options
    )
    for pair in zip(actual, (np.concatenate(out), np.hstack(lse)), strict=True):
        assert_close(*pair, "", EXACT)
