"""With `loss=True`, a model's loss and gradients are those of its own head and criterion."""

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.model_checks import assert_same_passes
from tests.models import VOCABULARY, logits_of
from tests.patched_models import EACH_MODEL, NEEDS_PADDLE_3, twins
from tests.support import assert_close, peak_bytes


def patched_twins(family, rng, **settings):
    ours, plain = twins(family, rng, **settings)
    assert pk.patch(ours, loss=True).loss == [""]
    return ours, plain


def outputs_of(model, ids, labels):
    return model(input_ids=ids, labels=labels, return_dict=False)


def ignoring(family, labels, where):
    return paddle.to_tensor(np.where(where, 0 if family == "gpt" else -100, labels.numpy()))


@EACH_MODEL
@pytest.mark.parametrize("is_tied", [False, True])
def test_same_loss_and_gradients(device, rng, ids, family, is_tied):
    is_tied = is_tied and family in ("llama", "qwen2", "gemma", "gpt", "mamba")
    ours, plain = patched_twins(family, rng, tie_word_embeddings=is_tied)
    labels = ignoring(family, ids().roll(1, 1), rng.random((2, 17)) < 0.4)
    assert outputs_of(ours, ids(), labels)[1] is None
    assert_same_passes(ours, plain, lambda model: outputs_of(model, ids(), labels)[0])
    if "deepseek_v2" not in family:
        named = ours(input_ids=ids(), labels=labels, return_dict=True)
        assert named.logits is None and "logits" not in named
        assert_close(named.loss, outputs_of(plain, ids(), labels)[0])


@EACH_MODEL
@NEEDS_PADDLE_3
def test_all_labels_ignored(cpu, rng, ids, family):
    labels = ignoring(family, ids(), True)
    losses = [float(outputs_of(model, ids(), labels)[0]) for model in patched_twins(family, rng)]
    np.testing.assert_equal(*losses)


@EACH_MODEL
def test_tokens_that_are_certain_or_hopeless(cpu, rng, ids, family):
    """A loss of exactly 0 leaves the count, and Paddle's CPU kernel caps a loss."""
    ours, plain = patched_twins(family, rng)
    for model in (ours, plain):
        final = [p for name, p in model.named_parameters() if "norm" in name and "weight" in name]
        final[-1].set_value(final[-1] * 100)
    logits = logits_of(plain, ids()).numpy()
    second, best = np.sort(logits)[..., -2:].transpose(2, 0, 1)
    is_certain = (best - second > 25) & (logits.argmax(-1) > 0)
    assert is_certain.any()
    labels = paddle.to_tensor(
        np.where(is_certain, logits.argmax(-1), logits[..., 1:].argmin(-1) + 1)
    )
    assert_close(*(outputs_of(model, ids(), labels)[0] for model in (ours, plain)), tolerance=1e-4)


@EACH_MODEL
def test_a_label_out_of_range_raises(cpu, rng, ids, family):
    for model in patched_twins(family, rng):
        with pytest.raises((ValueError, IndexError), match="label"):
            outputs_of(model, ids(), ids() + VOCABULARY)
        with pytest.raises((ValueError, IndexError), match="label"):
            outputs_of(model, ids(), paddle.full_like(ids(), -7))


@EACH_MODEL
def test_evaluation_keeps_its_logits(cpu, rng, ids, family):
    ours, plain = patched_twins(family, rng)
    ours.eval(), plain.eval()
    with paddle.no_grad():
        assert_close(*(outputs_of(m, ids(), ids())[1] for m in (ours, plain)), tolerance=1e-4)


@pytest.mark.parametrize("change", ["head", "criterion", "class weights"])
def test_a_changed_head_or_criterion_is_kept(cpu, rng, ids, change):
    ours, plain = patched_twins("llama", rng)
    for model in (ours, plain):
        if change == "class weights":
            model.criterion.loss_func.weight = paddle.linspace(1, 2, VOCABULARY)
        else:
            layer = model.lm_head if change == "head" else model.criterion
            layer.register_forward_post_hook(lambda _, __, result: result * 2)
    assert_same_passes(ours, plain, lambda model: outputs_of(model, ids(), ids())[0])
    pk.unpatch(ours)
    assert "has a hook, or is not the library's" in pk.patch(ours, loss=True).left_alone["loss"][""]


def test_the_logits_are_held_once(cpu, rng):
    ours, _ = patched_twins("llama", rng, vocab_size=16384)
    tokens = paddle.to_tensor(rng.integers(3, 16384, (1, 512)))
    with peak_bytes() as peak:
        outputs_of(ours, tokens, tokens)[0].backward()
    assert peak.value < 1.5 * 512 * 16384 * 4
