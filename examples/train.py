"""Trains a small PaddleNLP Mamba and Llama on English text, with and without the kernels.

The text is the Python reference manual that ships with Python, read as bytes.
"""

import argparse
import time
import zlib  # noqa: F401  Paddle 2.6.2 exports its own zlib; the system's must load first.
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import paddle
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, MambaConfig, MambaForCausalLM
from paddlenlp.transformers.mamba import modeling as mamba_modeling

SIZE = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4}


def mamba(kernels: bool) -> paddle.nn.Layer:
    # Mamba uses the kernels whenever they are installed; only the comparison needs this switch.
    mamba_modeling.is_fast_path_available = kernels
    return MambaForCausalLM(MambaConfig(**SIZE))


def llama(kernels: bool) -> paddle.nn.Layer:
    config = LlamaConfig(**SIZE, intermediate_size=688, num_attention_heads=4)
    config.use_fused_rms_norm = kernels
    config.use_fast_layer_norm = False  # The fused path reads it, but LlamaConfig lacks it.
    return LlamaForCausalLM(config)


def train(model: paddle.nn.Layer, batches: Sequence[paddle.Tensor]) -> tuple[list[float], float]:
    """Returns each step's loss and the median time of a step, in seconds."""
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    losses, times = [], []
    for batch in batches:
        started = time.perf_counter()
        logits = model(input_ids=batch[:, :-1], return_dict=True).logits
        loss = paddle.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))  # Also waits for the GPU.
        times.append(time.perf_counter() - started)
    return losses, median(times)


def compare(build: Callable[[bool], paddle.nn.Layer], batches: Sequence[paddle.Tensor]) -> None:
    print(f"\n{build.__name__.title()}")
    weights, seconds = None, []
    for label, kernels in (("with kernels", True), ("without", False)):
        model = build(kernels)
        weights = weights or {name: value.clone() for name, value in model.state_dict().items()}
        model.set_state_dict(weights)
        losses, step = train(model, batches)
        seconds.append(step)
        curve = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"  {label:<12} {1000 * step:8.1f} ms a step   loss {curve}", flush=True)
    print(f"  {seconds[1] / seconds[0]:.2f}x as fast with the kernels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int64)
    if min(vars(arguments).values()) < 1 or arguments.length >= len(text):
        parser.error(f"every size must be at least 1, and --length below {len(text)}")

    paddle.seed(0)
    starts = np.random.default_rng(0).integers(
        len(text) - arguments.length, size=(arguments.steps, arguments.batch, 1)
    )
    batches = [paddle.to_tensor(batch) for batch in text[starts + np.arange(arguments.length + 1)]]
    print(f"{paddle.get_device()}, fp32, batches of {arguments.batch} x {arguments.length} bytes")
    compare(mamba, batches)
    compare(llama, batches)


if __name__ == "__main__":
    main()
