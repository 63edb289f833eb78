"""Compares a patched model with its twin, whichever library they come from."""

from collections import Counter

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels import layers
from paddle_kernels.patching import mlp
from tests.support import assert_close

VOCABULARY = 97
# Of a tensor's typical size. Sums in another order, through two layers and their backward.
MODEL_TOLERANCE = 2e-4


def layers_named(model, *endings):
    return [layer for name, layer in model.named_sublayers() if name.endswith(endings)]


def take_gradients(model):
    named = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
    for parameter in model.parameters():
        parameter.clear_gradient(False)
    return named


def assert_same_passes(ours, plain, run, is_padded=False):
    """Compares what `run` gives for each model, and the gradients of a random sum of it."""
    results = [run(model) for model in (ours, plain)]
    # GPT adds -10000 to the scores of padding, which leaves them steps of 2^-10.
    tolerance = 2 * 2**-10 if is_padded and layers_named(plain, "norm1") else MODEL_TOLERANCE
    assert_close(*results, "result", tolerance)
    weights = np.random.default_rng(0).standard_normal(results[0].shape).astype("float32")
    for result in results:
        (result * paddle.to_tensor(weights)).sum().backward()
    actual, expected = map(take_gradients, (ours, plain))
    for name in [name for name in actual if name not in expected and ".experts." in name]:
        assert not actual.pop(name).numpy().any(), name  # An idle expert's is zeros, not None.
    assert expected and actual.keys() == expected.keys()
    for name, gradient in expected.items():
        if not name.endswith("k_proj.bias"):  # Without a rotation, this one is rounding alone.
            assert_close(actual[name], gradient, name, tolerance)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of our functions, by switch."""
    counts = Counter()

    def watch(owner, name, kind):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            counts.update([kind] + ["residual"] * ("residual" in keywords))
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    watch(pk, "rms_norm", "norm")
    watch(pk, "layer_norm", "norm")
    watch(layers, "layer_norm", "norm")
    watch(pk, "rotary_embedding_cached", "rope")
    watch(pk, "flash_attention", "attention")
    watch(pk, "moe_mlp", "moe")
    for owner, name in ((pk, "swiglu"), (pk, "geglu"), (mlp, "project_gated")):
        watch(owner, name, "mlp")
    return counts


@pytest.fixture
def ids():
    """A function, so that the tensor is made once the device is set."""
    return lambda: paddle.to_tensor(np.random.default_rng(0).integers(3, VOCABULARY, (2, 17)))
