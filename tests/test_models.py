"""PaddleNLP's models, unmodified, with and without the kernels."""

from collections import Counter
from importlib import import_module

import causal_conv1d_cuda_pd
import numpy as np
import paddle
import paddlenlp
import pytest
import selective_scan_cuda_pd

import fast_ln
import fused_ln
from tests.models import MODELS, VOCABULARY, build, generate, logits_of, train
from tests.support import assert_close


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each compiled operator."""
    counts = Counter()

    def watch(owner, attribute, name=None):
        function = getattr(owner, attribute)

        def counted(*arguments, **keywords):
            counts.update([name or attribute])
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, attribute, counted)

    conv, scan = causal_conv1d_cuda_pd._native, selective_scan_cuda_pd._native
    for module, name in [
        (fast_ln, "fast_ln"),
        (fast_ln, "fast_rms_norm"),
        (fused_ln, "fused_rms_norm"),
    ]:
        watch(module, name)
    # The mixer has calls of its own into the same kernels.
    watch(conv, "causal_conv1d_fwd")
    watch(conv, "causal_conv1d_bwd")
    watch(scan, "mixer_backward", "scan_backward")
    for declared, forward, backward in [
        (conv.causal_conv1d, "causal_conv1d_fwd", "causal_conv1d_bwd"),
        (scan.selective_scan, "scan_forward", "scan_backward"),
    ]:
        watch(declared, "forward", forward)
        watch(declared, "backward", backward)
    watch(conv, "causal_conv1d_update")
    watch(import_module("paddle_kernels.scan")._update, "forward", "state_update")
    return counts


def disable_mamba_kernels(monkeypatch):
    """Mamba has no switch: it uses the kernels whenever they import."""
    modeling = import_module("paddlenlp.transformers.mamba.modeling")
    assert modeling.is_fast_path_available
    monkeypatch.setattr(modeling, "is_fast_path_available", False)


@pytest.mark.parametrize("name", MODELS)
def test_same_losses_and_weights(device, rng, calls, monkeypatch, name):
    if name == "qwen2" and paddlenlp.__version__.startswith("3.0.0b1"):
        pytest.skip("this PaddleNLP's Qwen2 has no fused path")
    paddle.seed(0)
    ours, plain = build(name, True), build(name, False)
    plain.set_state_dict(ours.state_dict())
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 41)))
    losses = train(ours, ids)
    assert set(calls) == set(MODELS[name][3])

    calls.clear()
    disable_mamba_kernels(monkeypatch)
    np.testing.assert_allclose(losses, train(plain, ids), rtol=1e-4, equal_nan=False)
    assert not calls
    assert losses[-1] < losses[0]
    for key, weight in plain.state_dict().items():
        np.testing.assert_allclose(
            ours.state_dict()[key].numpy(), weight.numpy(), atol=1e-4, equal_nan=False, err_msg=key
        )


@paddle.no_grad()
def test_mamba_cached_decoding_equals_a_full_forward(device, rng, calls, monkeypatch):
    model = build("mamba", True)
    model.eval()
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 14)))
    step = model(input_ids=ids[:, :6], use_cache=True, return_dict=True)
    logits = [step.logits]
    for t in range(6, 14):
        step = model(
            input_ids=ids[:, t : t + 1], cache=step.cache, use_cache=True, return_dict=True
        )
        logits.append(step.logits)
    assert calls["causal_conv1d_update"] == calls["state_update"] == 8 * 2
    assert_close(paddle.concat(logits, 1), logits_of(model, ids))
    disable_mamba_kernels(monkeypatch)
    assert_close(paddle.concat(logits, 1), logits_of(model, ids))


@pytest.mark.parametrize("name", ["llama", "gpt", "mamba", "jamba"])
def test_same_generation(device, rng, calls, monkeypatch, name):
    paddle.seed(0)
    ours, plain = build(name, True), build(name, False)
    plain.set_state_dict(ours.state_dict())
    ids = paddle.to_tensor(rng.integers(3, VOCABULARY, (2, 7)))

    tokens, scores = generate(ours, ids)
    assert calls["state_update" if "amba" in name else MODELS[name][3][0]]
    disable_mamba_kernels(monkeypatch)
    expected_tokens, expected_scores = generate(plain, ids)
    assert tokens.tolist() == expected_tokens.tolist()
    assert_close(scores, expected_scores)
