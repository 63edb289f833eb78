"""The PyTorch process of the `step` family: transformers' Llama with Liger and cuDNN attention."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

from . import shapes
from .timing import peak_megabytes
from .wall_clock import wall_times


def _step(model: Any, ids: torch.Tensor, fuses_loss: bool) -> None:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        model(ids, labels=ids, use_cache=False, skip_logits=fuses_loss).loss.backward()
    model.zero_grad()


def _figures() -> dict[str, object]:
    apply_liger_kernel_to_llama()
    with torch.device("cuda"):
        config = LlamaConfig(**shapes.STEP_LLAMA)
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(model.config.vocab_size, shapes.STEP_TOKENS)
    step = partial(_step, model.train(), ids)
    steps = {"pytorch": partial(step, True), "pytorch, with logits": partial(step, False)}
    return {
        "us": wall_times(steps, torch.cuda.synchronize),
        "megabytes": {name: peak_megabytes(step) for name, step in steps.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.step_peer", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.parse_args().file.write_text(json.dumps(_figures()))
