"""The references, which every other test trusts, against scalar loops over the definitions."""

import numpy as np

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
