"""Trains a small Llama with and without FP8, and prints the losses: python -m examples.fp8

The text is the Python reference manual that ships with Python, as bytes.
"""

import argparse
import warnings
import zlib  # noqa: F401  Paddle 2.6.2 exports its own zlib; the system's must load first.
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import paddle_kernels
from paddle_kernels import fp8

BATCH, LENGTH, REPORTS = 8, 128, 5
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384}
TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)


def train(recipe: str | None, steps: int, seed: int) -> list[float]:
    """The mean loss of each fifth of the steps."""
    paddle.seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=2, num_attention_heads=4))
    paddle_kernels.patch(model, loss=True)
    if recipe:
        fp8.convert(model, recipe)
    rate = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, steps)
    optimizer = paddle.optimizer.AdamW(rate, parameters=model.parameters())
    starts = np.random.default_rng(seed).integers(len(TEXT) - LENGTH, size=(steps, BATCH, 1))
    losses = []
    for start in starts:
        ids = paddle.to_tensor(TEXT[start + np.arange(LENGTH + 1)].astype("int64"))
        with paddle.amp.auto_cast(paddle.get_device() != "cpu", dtype="bfloat16"):
            loss = model(input_ids=ids[:, :-1], labels=ids[:, 1:], return_dict=True).loss
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
        losses.append(float(loss))
    return [float(part.mean()) for part in np.array_split(losses, REPORTS)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.fp8", description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="average over this many seeds")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.steps < REPORTS:
        parser.error(f"--steps must be at least {REPORTS}")
    warnings.filterwarnings("ignore", module="paddle")  # Deprecations would split our lines.
    print(f"The mean loss of each fifth of {arguments.steps} steps, on {paddle.get_device()}")
    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    for recipe in (None, "current", "delayed", "blockwise"):
        curves = [train(recipe, arguments.steps, seed) for seed in seeds]
        print(f"{recipe or 'no FP8':<10}", *(f"{loss:.4f}" for loss in np.mean(curves, 0)))


if __name__ == "__main__":
    main()
