"""`patch` and `quantize` on a model with real weights."""

from pydoc_data.topics import topics

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from examples.pretrained import SMALL_MODEL, load, perplexity

pytestmark = pytest.mark.slow

TEXT = (
    "Water boils at one hundred degrees Celsius at sea level. On a high mountain the pressure of "
    "the air is lower, so water boils at a lower temperature and food takes longer to cook."
)
PROMPTS = ["The capital of France is", "Here is a list of the planets of the solar system:"]


def greedy_text(model, tokenizer):
    rows = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    ids = np.array([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    mask = paddle.to_tensor((ids > 0).astype("int64"))
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(-1) - 1}
    tokens = model.generate(
        paddle.to_tensor(ids), **inputs, max_new_tokens=24, decode_strategy="greedy_search"
    )[0]
    return tokenizer.decode_batch(tokens.tolist())


def test_same_perplexity_and_greedy_text(cpu):
    model, tokenizer = load(SMALL_MODEL)
    tokens = tokenizer.encode(TEXT).ids
    expected, text = perplexity(model, tokens), greedy_text(model, tokenizer)
    assert expected < 30 and "Paris" in text[0]
    assert not pk.patch(model, loss=True).left_alone
    assert perplexity(model, tokens) == pytest.approx(expected, rel=1e-4)
    assert greedy_text(model, tokenizer) == text


def test_int8_keeps_the_perplexity(cpu):
    model, tokenizer = load(SMALL_MODEL)
    tokens = tokenizer.encode(" ".join(topics["assignment"].split())).ids[:1024]
    expected = perplexity(model, tokens)
    assert len(pk.quantize(model, bits=8).layers) == 210
    assert perplexity(model, tokens) == pytest.approx(expected, rel=0.01)
