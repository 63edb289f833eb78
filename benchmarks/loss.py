"""The installed `linear_cross_entropy`, forward and backward, beside its three matrix products."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_kernels import linear_cross_entropy

from . import shapes
from .beside_pytorch import from_pytorch, peak_megabytes
from .loss_problem import checked_rows, inputs
from .report import Row
from .wall_clock import wall_times

# Of the relative error in the 2-norm. The logits, their gradient and each chunk's sum are rounded.
_BOUND = 1e-2


def _step(x: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    leaves = [x.detach(), weight.detach()]
    for leaf in leaves:
        leaf.stop_gradient = False
    loss = linear_cross_entropy(leaves[0], leaves[1], labels, transpose_y=True)
    loss.backward()
    return [loss, *(leaf.grad for leaf in leaves)]


def _three_products(x: Tensor, weight: Tensor) -> object:
    logits = paddle.matmul(x, weight, False, True)
    return paddle.matmul(logits, weight), paddle.matmul(logits, x, True)


def _check(results: Sequence[Tensor], exact: dict[str, Any]) -> None:
    for (name, expected), result in zip(exact.items(), results, strict=True):
        actual = (checked_rows(result) if result.ndim else result).astype("float32").numpy()
        error = np.linalg.norm(actual - np.array(expected)) / np.linalg.norm(expected)
        if not error <= _BOUND:
            raise SystemExit(f"error: loss: {name} is off by {error:.2e} relative to float64")


def rows(with_peers: bool) -> Iterator[Row]:
    document = from_pytorch("loss_peers", *([] if with_peers else ["--no-peers"]))
    for shape, figures in zip(shapes.LOSS, document, strict=True):
        *arrays, variants = inputs(shape)
        x, weight = map(paddle.to_tensor, arrays)  # Paddle reads uint16 as bfloat16.
        steps = {v: partial(_step, x, weight, paddle.to_tensor(y)) for v, y in variants.items()}
        for variant, step in steps.items():
            _check(step(), figures[variant]["exact"])
        floor = {"floor": partial(_three_products, x, weight)}
        times = wall_times(steps | floor, paddle.device.synchronize)
        for variant, step in steps.items():
            peers = figures[variant]
            megabytes = {"ours": peak_megabytes(step)} | peers["megabytes"]
            measured = times[variant], times["floor"], peers["us"]
            yield Row("loss", "bwd", shape, variant, *measured, megabytes=megabytes)
