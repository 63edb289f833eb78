"""A patched model under Trainer, recompute, AMP, export, and pipeline and tensor parallelism."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_kernels as pk
from tests import tensor_parallel
from tests.model_checks import MODEL_TOLERANCE, assert_same_passes, take_gradients
from tests.models import VOCABULARY, logits_of
from tests.patched_models import (
    EACH_MODEL,
    FAMILIES,
    NEEDS_PADDLE_3,
    assert_same_model,
    twins,
    without_head,
)
from tests.support import as_list, assert_close, peak_bytes, to_numpy
from tests.test_distributed import run_script


def padding():
    return paddle.to_tensor(np.arange(17) >= np.array([[0], [5]])).astype("int64")


@EACH_MODEL
@pytest.mark.parametrize("granularity", ["full", "full_attn", "core_attn"])
@pytest.mark.parametrize("reentrant", [True, False])
@NEEDS_PADDLE_3
def test_recompute(cpu, rng, ids, family, granularity, reentrant):
    if granularity == "full_attn" and (
        "deepseek_v2" in family or (family == "gpt" and not reentrant)
    ):
        pytest.skip("fails unpatched")
    ours, plain = twins(family, rng, use_cache=False)
    pk.patch(ours)
    ours.config.recompute_use_reentrant = reentrant
    ours.config.recompute_granularity = granularity
    for layer in ours.sublayers():
        if hasattr(layer, "enable_recompute"):
            layer.enable_recompute = layer.layerwise_recompute = True
            layer.recompute_granularity = granularity
    assert_same_model(ours, plain, ids(), attention_mask=padding())


@EACH_MODEL
@NEEDS_PADDLE_3
def test_trainer(cpu, rng, tmp_path, family):
    from paddlenlp.trainer import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in rng.integers(3, VOCABULARY, (8, 12))]
    ours, plain = twins(family, rng, use_cache=False)
    pk.patch(ours, loss=True)
    results = []
    for model in (ours, plain):
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        settings |= {"max_steps": 2, "device": "cpu", "report_to": "none", "disable_tqdm": True}
        trainer = Trainer(
            model, args=TrainingArguments(str(tmp_path), **settings), train_dataset=rows
        )
        prediction = trainer.train().training_loss, trainer.predict(rows).metrics["test_loss"]
        results.append(prediction)
    np.testing.assert_allclose(*results, rtol=MODEL_TOLERANCE, equal_nan=False)


@EACH_MODEL
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_is_as_accurate_as_the_models_own(gpu, rng, ids, calls, family, level, dtype):
    def passes(model, is_mixed=True):
        with paddle.amp.auto_cast(is_mixed, level=level, dtype=dtype):
            inputs = {"attention_mask": padding(), "labels": ids(), "return_dict": False}
            loss = model(input_ids=ids(), **inputs)[0]
        (loss * 64).backward()
        found = take_gradients(model)  # An idle expert has none.
        every = (found.get(name, 0 * weight) for name, weight in model.named_parameters())
        return np.concatenate([to_numpy(gradient).ravel() for gradient in every])

    ours, plain = twins(family, rng, use_cache=False)
    exact = passes(plain, is_mixed=False)
    if level == "O2":
        ours, plain = paddle.amp.decorate([ours, plain], level=level, dtype=dtype)
    pk.patch(ours, loss=True)
    actual, expected = (np.linalg.norm(passes(model) - exact) for model in (ours, plain))
    assert actual <= 1.5 * expected
    assert calls["attention"] or family == "mamba"
    assert calls["moe"] or "+experts" not in family


@pytest.mark.parametrize("family", [f for f in FAMILIES if f not in ("mamba", "deepseek_v2")])
def test_decoding_in_half_precision(gpu, rng, ids, calls, family):
    def decode(model):
        model.eval()
        return to_numpy(logits_of(model, ids(), attention_mask=padding())), model.generate(
            ids(), attention_mask=padding(), max_new_tokens=3, decode_strategy="greedy_search"
        )[0]

    ours, plain = twins(family, rng)
    pk.patch(ours)
    with paddle.no_grad():
        expected, expected_tokens = decode(plain)
        with paddle.amp.auto_cast(dtype="float16"):
            actual, tokens = decode(ours)
    assert np.linalg.norm(actual - expected) <= 8 * 2**-10 * np.linalg.norm(expected)
    assert tokens.tolist() == expected_tokens.tolist()
    assert calls["attention"] > 2


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma", "mistral", "gpt"])
@NEEDS_PADDLE_3
def test_export(cpu, rng, ids, calls, tmp_path, family):
    ours, plain = twins(family, rng, use_cache=False)
    pk.patch(ours, loss=True)
    ours.eval()
    graph = paddle.jit.to_static(ours, [InputSpec([2, 17], "int64")], full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "model"))
    assert calls["norm"] and (calls["rope"] or family == "gpt")
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert_close(loaded(ids()), logits_of(plain, ids()), tolerance=MODEL_TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "gpt", "mamba"])
@pytest.mark.parametrize("full_graph", [False, True])
@NEEDS_PADDLE_3
def test_graphs_of_any_shape(cpu, rng, ids, family, full_graph):
    ours, plain = map(without_head, twins(family, rng, use_cache=False, return_dict=False))
    pk.patch(ours)
    graph = paddle.jit.to_static(ours, [InputSpec([None, None], "int64")], full_graph=full_graph)
    assert_close(as_list(graph(ids()))[0], logits_of(plain, ids()), tolerance=MODEL_TOLERANCE)


class Classifier(paddle.nn.Layer):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm = body, paddle.nn.LayerNorm(32)

    def forward(self, ids):
        return self.norm(logits_of(self.body, ids) * 2)


@pytest.mark.parametrize("family", ["llama", "gpt"])
@pytest.mark.parametrize("full_graph", [False, True])
@NEEDS_PADDLE_3
def test_training_in_a_graph_around_the_model(cpu, rng, ids, family, full_graph):
    ours, plain = (Classifier(without_head(model)) for model in twins(family, rng, use_cache=False))
    pk.patch(ours)
    graph = paddle.jit.to_static(ours, full_graph=full_graph)
    assert_same_passes(graph, plain, lambda model: model(ids()))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen2_moe", "gemma", "deepseek_v2", "gpt"])
@pytest.mark.parametrize("is_padded", [False, True])
@NEEDS_PADDLE_3
def test_pipeline_layers(cpu, rng, ids, calls, family, is_padded):
    module = pytest.importorskip(f"paddlenlp.transformers.{family}.modeling_pp")
    prefix, config = FAMILIES[family][0], twins(family, rng)[0].config
    last = "LayerNormPipe" if family == "gpt" else f"{prefix}RMSNormPipe"
    names = (f"{prefix}EmbeddingPipe", *[f"{prefix}DecoderLayerPipe"] * 2, last)
    ours, plain = (
        paddle.nn.Sequential(
            *(
                getattr(module, name)(
                    config, *[0] * (family == "deepseek_v2" and "Decoder" in name)
                )
                for name in names
            )
        )
        for _ in range(2)
    )
    plain.set_state_dict(ours.state_dict())
    patched = pk.patch(ours)
    assert (patched.family, patched.residual_norm, patched.left_alone) == (family, ["1", "2"], {})
    inputs = (ids(), padding().astype("bool")) if is_padded else ids()
    assert_same_passes(ours, plain, lambda stages: stages(inputs), is_padded)
    assert calls["attention"] >= 2 and calls["residual"] == 2


@NEEDS_PADDLE_3
def test_tensor_parallel_layers(tmp_path):
    run_script(tensor_parallel, tmp_path, 2)


def test_the_gated_product_is_not_kept_for_the_backward(device, rng):
    model = twins("llama", rng, intermediate_size=4096, num_hidden_layers=8)[0]
    pk.patch(model)
    tokens = paddle.to_tensor(rng.integers(3, VOCABULARY, (1, 64)))
    with peak_bytes() as peak:
        logits_of(model, tokens)
    assert peak.value < 8 * 2.5 * 64 * 4096 * 4  # Gate and up in each layer, and not a third.
