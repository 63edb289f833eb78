"""Quantises a pretrained Llama, and prints its size, perplexity, speed and text before and after.

Run it from the checkout: python -m examples.quantize. The perplexity is of the Python reference
manual that ships with Python.
"""

import argparse
import time
import warnings
import zlib  # noqa: F401  Paddle 2.6.2 exports its own zlib; the system's must load first.
from pydoc_data.topics import topics
from statistics import geometric_mean
from typing import Any

import paddle

import paddle_kernels

from .pretrained import SMALL_MODEL, load, perplexity

PROMPT = "The most important thing to know about the Moon is"
WINDOWS, WINDOW_TOKENS, NEW_TOKENS = 8, 256, 32


@paddle.no_grad()
def describe(model: Any, tokenizer: Any) -> None:
    size = sum(int(t.size) * t.element_size() for t in model.state_dict().values())
    print(f"  {size / 1e6:.0f} MB", end="", flush=True)
    texts = sorted(topics.values(), key=len)[-WINDOWS:]
    windows = (tokenizer.encode(" ".join(text.split())).ids[:WINDOW_TOKENS] for text in texts)
    mean = geometric_mean(perplexity(model, window) for window in windows)
    print(f", perplexity {mean:.2f}", end="", flush=True)
    ids, started = paddle.to_tensor([tokenizer.encode(PROMPT).ids]), time.perf_counter()
    options = {"attention_mask": paddle.ones_like(ids), "max_new_tokens": NEW_TOKENS}
    (tokens,) = model.generate(ids, **options, decode_strategy="greedy_search")[0].tolist()
    print(f", {len(tokens) / (time.perf_counter() - started):.1f} tokens a second")
    print(f"  {PROMPT + tokenizer.decode(tokens)!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.quantize", description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="a folder, or a hub's name")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=8)
    parser.add_argument("--group-size", type=int, choices=(32, 64, 128, 0), default=64)
    parser.add_argument("--zero-point", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="paddlenlp")  # Its deprecations would split our lines.
    if paddle.get_device().startswith("gpu"):
        paddle.set_default_dtype("bfloat16")
    try:
        model, tokenizer = load(arguments.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    paddle_kernels.patch(model)
    print("Before")
    describe(model, tokenizer)
    form = arguments.bits, arguments.group_size or None
    print(paddle_kernels.quantize(model, *form, zero_point=arguments.zero_point))
    print("After")
    describe(model, tokenizer)


if __name__ == "__main__":
    main()
