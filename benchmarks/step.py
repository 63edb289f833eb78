"""The forward and backward of a PaddleNLP Llama, patched with every switch on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_kernels import fp8, patch

from . import shapes
from .beside_pytorch import from_pytorch, peak_megabytes
from .report import Row
from .wall_clock import wall_times

_CHECKED_TOKENS = 512
# Of the relative difference in the 2-norm, between two passes in bf16 through every layer.
_BOUND = 0.1
_RECIPES = ("current", "delayed", "blockwise")


def build() -> tuple[Any, Tensor]:
    paddle.seed(0)
    paddle.set_default_dtype("bfloat16")
    model = LlamaForCausalLM(LlamaConfig(**shapes.STEP_LLAMA, dtype="bfloat16"))
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=shapes.STEP_TOKENS)
    return model, paddle.to_tensor(ids)


def _free_gradients(model: Any) -> None:
    for parameter in model.parameters():
        parameter.clear_gradient(False)


def step(model: Any, ids: Tensor, positions: Tensor) -> None:
    model(input_ids=ids, position_ids=positions, labels=ids)[0].backward()
    _free_gradients(model)


def _first_gradient(model: Any, ids: Tensor) -> Any:
    model(input_ids=ids, labels=ids)[0].backward()
    gradient = model.llama.layers[0].self_attn.k_proj.weight.grad.astype("float32").numpy()
    _free_gradients(model)
    return gradient


def rows(with_peers: bool) -> Iterator[Row]:
    peers = from_pytorch("step_peer") if with_peers else {"us": {}, "megabytes": {}}
    model, ids = build()
    expected = _first_gradient(model, ids[:, :_CHECKED_TOKENS])
    patch(model, loss=True)
    difference = _first_gradient(model, ids[:, :_CHECKED_TOKENS]) - expected
    error = np.linalg.norm(difference) / np.linalg.norm(expected)
    print(f"  the first layer's gradient differs from the unpatched model's by {error:.1%}")
    if not error <= _BOUND:
        raise SystemExit("error: step: the patched model's gradient differs")
    ours = partial(step, model, ids, paddle.arange(ids.shape[1]).expand(ids.shape))
    time = wall_times({"ours": ours}, paddle.device.synchronize)["ours"]
    megabytes = {"ours": peak_megabytes(ours)} | peers["megabytes"]
    yield Row("llama 3B", "bwd", ids.shape, "", time, None, peers["us"], megabytes=megabytes)
    for recipe in _RECIPES:
        fp8.convert(model, recipe)
        converted = wall_times({"ours": ours}, paddle.device.synchronize)["ours"]
        # Each measurement stacks its peak on the last, so 80 GB have room for only one more.
        memory = {"ours": peak_megabytes(ours)} if recipe == _RECIPES[0] else {}
        labels = "llama 3B", "bwd", ids.shape, f"FP8, {recipe}"
        yield Row(*labels, converted, None, {"bf16": time}, megabytes=memory)
