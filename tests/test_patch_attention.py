"""A patched model attends as its own code does without flash attention, whatever the mask."""

import sys

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.model_checks import MODEL_TOLERANCE, assert_same_passes, layers_named
from tests.models import logits_of
from tests.patched_models import EACH_ATTENDING, ROTATING, assert_same_model, twins
from tests.support import assert_close, peak_bytes

PLACES = np.arange(17)
CAUSAL = PLACES[:, None] >= PLACES
DOCUMENT_ENDS = np.array([[5] * 5 + [17] * 12, [9] * 9 + [14] * 5 + [17] * 3])
PACKED = CAUSAL & (PLACES[:, None] < DOCUMENT_ENDS[:, None])
LEFT = np.array([[0], [5]]) <= PLACES
MASKS = {
    "ones": np.ones((2, 17), bool),
    "left": LEFT,
    "right": LEFT[:, ::-1],
    "holes": np.stack([PLACES % 3 > 0, PLACES % 5 < 3]),
    "empty row": np.array([[2], [17]]) <= PLACES,
    "packed": PACKED[:, None],
    "packed and padded": (PACKED & LEFT[:, None, ::-1] & LEFT[:, ::-1, None])[:, None],
}


def mask_of(values):
    return paddle.to_tensor(values.astype("int64"))


@EACH_ATTENDING
@pytest.mark.parametrize("mask", MASKS)
def test_masks(cpu, rng, ids, calls, family, mask):
    """The padding's own logits agree too."""
    ours, plain = twins(family, rng, use_flash_attention=mask == "left")
    pk.patch(ours)
    given = mask_of(MASKS[mask]).astype("bool" if family == "jamba" else "int64")
    assert_same_model(ours, plain, ids(), attention_mask=given)
    assert calls["attention"]


@EACH_ATTENDING
def test_layers_with_hooks_get_the_dense_mask(cpu, rng, ids, calls, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    for layer in layers_named(ours, "self_attn"):
        layer.register_forward_pre_hook(lambda *_: None)
    assert_same_model(ours, plain, ids(), attention_mask=mask_of(LEFT))
    assert calls["attention"]


@pytest.mark.parametrize("family", [f for f in ROTATING if f.startswith(("llama", "qwen", "deep"))])
def test_packed_by_row_indices(cpu, rng, ids, family):
    ours, plain = twins(family, rng, use_flash_attention=True)
    if "attn_mask_startend_row_indices" not in type(ours).forward.__code__.co_varnames:
        pytest.skip("this PaddleNLP's model takes no row indices")
    pk.patch(ours)
    bounds = {"attn_mask_startend_row_indices": paddle.to_tensor(DOCUMENT_ENDS.astype("int32"))}
    dense = {"attention_mask": mask_of(PACKED[:, None])}
    assert_same_passes(ours, plain, lambda m: logits_of(m, ids(), **bounds if m is ours else dense))
    ours.config.use_flash_attention = False  # Its own code then ignores them.
    assert_same_model(ours, plain, ids(), **bounds)


@pytest.mark.parametrize("family", ROTATING)
def test_left_padding_with_negative_positions(device, rng, ids, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    mask = mask_of(LEFT)
    positions = LEFT.cumsum(-1) - 1

    def run(model):
        wraps = model is plain and paddle.__version__ < "3"  # Paddle 2.6 takes no negative index.
        given = paddle.to_tensor(positions % 17 if wraps else positions)
        return logits_of(model, ids(), attention_mask=mask, position_ids=given)

    assert_same_passes(ours, plain, run)


@pytest.mark.parametrize("family", [*ROTATING, "gpt"])
@pytest.mark.parametrize("flash", [False, True])
def test_continuing_a_cache_and_the_backward_through_it(cpu, rng, ids, calls, family, flash):
    ours, plain = twins(family, rng, use_flash_attention=flash)
    pk.patch(ours)
    mask = mask_of(LEFT)
    positions = (mask.cumsum(-1) - 1).clip(0)

    def run(model):
        cache, logits = None, []
        for first, end in ((0, 3), (3, 12), (12, 13), (13, 17)):
            inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, first:end]}
            inputs |= {"past_key_values": cache, "use_cache": True, "return_dict": False}
            own, cache = model(input_ids=ids()[:, first:end], **inputs)[:2]
            logits.append(own)
        return paddle.concat(logits, 1)

    assert_same_passes(ours, plain, run, is_padded=True)
    assert calls["attention"] >= 8


@pytest.mark.parametrize("family", [f for f in [*ROTATING, "gpt", "jamba"] if f != "deepseek_v2"])
def test_padded_generation(cpu, rng, ids, family):
    ours, plain = twins(family, rng)
    pk.patch(ours, loss=True)
    results = []
    for model in (ours, plain):
        model.eval()
        options = {"max_new_tokens": 5, "decode_strategy": "greedy_search", "use_cache": True}
        results.append(model.generate(ids(), attention_mask=mask_of(LEFT), **options))
    assert results[0][0].tolist() == results[1][0].tolist()
    assert_close(results[0][1], results[1][1], tolerance=MODEL_TOLERANCE)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"alibi": True}),
        ("gemma", {"alibi": True}),
        ("llama", {"fuse_attention_qkv": True, "fuse_attention_ffn": True}),
        ("qwen2", {"fuse_attention_qkv": True, "fuse_attention_ffn": True}),
        ("qwen2", {"hidden_act": "gelu"}),
        ("mistral", {"hidden_act": "relu"}),
        ("gpt", {"fuse_attention_qkv": True, "scale_qk_coeff": 3.0}),
    ],
)
def test_other_settings(cpu, rng, ids, calls, family, settings):
    ours, plain = twins(family, rng, **settings)
    patched = pk.patch(ours)
    assert ("mlp" in patched.left_alone) == (settings.get("hidden_act") == "relu")
    assert_same_model(ours, plain, ids(), attention_mask=mask_of(LEFT))
    assert calls["attention"]


@EACH_ATTENDING
def test_output_attentions_runs_the_models_code(cpu, rng, ids, calls, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    inputs = {"attention_mask": mask_of(LEFT), "output_attentions": True, "return_dict": True}
    pair = (getattr(m, family)(input_ids=ids(), **inputs).attentions for m in (ours, plain))
    for actual, expected in zip(*pair, strict=True):
        assert_close(actual, expected, tolerance=MODEL_TOLERANCE)
    assert not calls["attention"]


@EACH_ATTENDING
def test_dropout_follows_the_model(cpu, rng, ids, monkeypatch, family):
    ours, _ = twins(family, rng, attention_dropout=0.25, attention_probs_dropout_prob=0.25)
    pk.patch(ours)
    rates, attend = set(), pk.flash_attention

    def watched(*tensors, dropout, **options):
        rates.add((ours.training, dropout))
        return attend(*tensors, dropout=dropout, **options)

    monkeypatch.setattr(pk, "flash_attention", watched)
    for set_mode in (ours.train, ours.eval):
        set_mode()
        logits_of(ours, ids())
    assert rates == {(True, 0 if family in ("llama", "mistral") else 0.25), (False, 0)}


@EACH_ATTENDING
def test_no_dense_mask_and_no_repeated_heads(cpu, rng, monkeypatch, family):
    length = 4096
    ours, _ = twins(family, rng, max_position_embeddings=length)
    pk.patch(ours)
    monkeypatch.setattr(sys.modules[type(ours).__module__], "_make_causal_mask", None, False)
    heads, attend = set(), pk.flash_attention

    def watched(q, k, v, **options):
        heads.add(k.shape[2])
        return attend(q, k, v, **options)

    monkeypatch.setattr(pk, "flash_attention", watched)
    tokens, mask = paddle.full([1, length], 5, "int64"), mask_of(np.arange(length)[None] > 2)
    with paddle.no_grad(), peak_bytes() as peak:
        logits_of(ours, tokens, attention_mask=mask)
    assert peak.value < length * length
    assert heads == {4 if family in ("gpt", "deepseek_v2") else 2}
