"""Trains a small PaddleNLP Llama and Mamba on English text, with and without `patch`.

The text is the Python reference manual that ships with Python, read as bytes.
"""

import argparse
import gc
import time
import warnings
import zlib  # noqa: F401  Paddle 2.6.2 exports its own zlib; the system's must load first.
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import paddle
from paddle.base import core
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, MambaConfig, MambaForCausalLM
from paddlenlp.transformers.mamba import modeling as mamba_modeling

import paddle_kernels

SIZE = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2}
ON_GPU = paddle.get_device().startswith("gpu")


def llama(kernels: bool) -> paddle.nn.Layer:
    return LlamaForCausalLM(LlamaConfig(**SIZE, intermediate_size=688, num_attention_heads=4))


def mamba(kernels: bool) -> paddle.nn.Layer:
    # Mamba uses the kernels whenever they are installed; only the comparison needs this switch.
    mamba_modeling.is_fast_path_available = kernels
    return MambaForCausalLM(MambaConfig(**SIZE))


# PaddleNLP's own scan takes minutes on longer sequences.
LENGTHS = {llama: 1024, mamba: 128}


def bytes_held(which: str) -> int:
    """By Paddle's tensors: `which` is "current" or "peak"."""
    place = "device" if ON_GPU else "host"
    return int(getattr(core, f"{place}_memory_stat_{which}_value")("Allocated", 0))


def train(model: paddle.nn.Layer, batches: Sequence[paddle.Tensor]) -> tuple[float, int]:
    """Prints each step's loss. Returns a step's median seconds, and the peak of added bytes."""
    gc.collect()  # Frees the previous model.
    # Paddle 2.6 cannot reset its peak, so this raises the memory in use to it.
    _filler = paddle.empty([bytes_held("peak") - bytes_held("current")], "uint8")
    before = bytes_held("current")
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    times = []
    for batch in batches:
        started = time.perf_counter()
        # Attention's GPU kernels take half precision.
        with paddle.amp.auto_cast(ON_GPU, dtype="bfloat16"):
            logits = model(input_ids=batch[:, :-1], return_dict=True).logits
        logits = logits.flatten(0, 1).astype("float32")
        loss = paddle.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f" {float(loss):.4f}", end="", flush=True)  # Also waits for the GPU.
        times.append(time.perf_counter() - started)
    return median(times), bytes_held("peak") - before


def compare(build: Callable[[bool], paddle.nn.Layer], batches: Sequence[paddle.Tensor]) -> None:
    weights, figures = None, []
    for label, kernels in (("with patch", True), ("without", False)):
        model = build(kernels)
        weights = weights or {name: value.clone() for name, value in model.state_dict().items()}
        model.set_state_dict(weights)
        if kernels:
            print(f"  {paddle_kernels.patch(model)}")
        print(f"  {label:<10}  loss", end="", flush=True)
        seconds, peak = train(model, batches)
        print(f"  {1000 * seconds:8.1f} ms a step, peak {peak / 1e6:.0f} MB", flush=True)
        figures.append((seconds, peak))
    speed, memory = figures[1][0] / figures[0][0], figures[0][1] / figures[1][1]
    print(f"  {speed:.2f}x as fast with patch, in {memory:.0%} of the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, help="by default 1024 for Llama and 128 for Mamba")
    arguments = parser.parse_args()
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int64)
    sizes = [size for size in vars(arguments).values() if size is not None]
    if min(sizes) < 1 or (arguments.length or 0) >= len(text):
        parser.error(f"every size must be at least 1, and --length below {len(text)}")

    warnings.filterwarnings("ignore", module="paddlenlp")  # Its deprecations would split our lines.
    paddle.seed(0)
    print(f"{paddle.get_device()}, {'bf16 under AMP' if ON_GPU else 'fp32'}")
    for build, default_length in LENGTHS.items():
        length = arguments.length or default_length
        shape = (arguments.steps, arguments.batch, 1)
        starts = np.random.default_rng(0).integers(len(text) - length, size=shape)
        print(f"\n{build.__name__.title()}, batches of {arguments.batch} x {length} bytes")
        compare(build, [paddle.to_tensor(batch) for batch in text[starts + np.arange(length + 1)]])


if __name__ == "__main__":
    main()
