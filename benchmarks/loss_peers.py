"""The PyTorch process of the `loss` family: the float64 answers and the peers' figures, as JSON."""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from . import shapes
from .checks import in_float64
from .loss_problem import IGNORED, checked_rows, inputs
from .timing import peak_megabytes
from .wall_clock import wall_times

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
_EXACT_TOKENS = 1024  # At a time.


@cache
def _peers() -> dict[str, Loss]:
    from cut_cross_entropy import linear_cross_entropy
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def unfused(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy((x @ weight.T).float(), labels)

    liger = LigerFusedLinearCrossEntropyLoss()
    return {
        "torch.compile": torch.compile(unfused, dynamic=False),
        "liger": lambda x, weight, labels: liger(weight, x, labels),
        "cce": linear_cross_entropy,
    }


def _exact(leaves: Sequence[torch.Tensor], labels: torch.Tensor) -> dict[str, object]:
    x, weight = in_float64(leaves)
    total, count = 0.0, (labels != IGNORED).sum()
    for own in torch.arange(len(x), device="cuda").split(_EXACT_TOKENS):
        loss = cross_entropy(x[own] @ weight.T, labels[own], reduction="sum") / count
        loss.backward()
        total += loss.item()
    dx, dweight = (checked_rows(leaf.grad).tolist() for leaf in (x, weight))
    return {"loss": total, "dx": dx, "dweight": dweight}


def _step(loss: Loss, leaves: Sequence[torch.Tensor], labels: torch.Tensor) -> object:
    return torch.autograd.grad(loss(leaves[0], leaves[1], labels), leaves)


def _figures(shape: Sequence[int], with_peers: bool) -> dict[str, object]:
    *arrays, variants = inputs(shape)
    leaves = [torch.from_numpy(a).view(torch.bfloat16).cuda().requires_grad_() for a in arrays]
    figures: dict[str, object] = {}
    for variant, given in variants.items():
        labels = torch.from_numpy(given).cuda()
        peers = _peers() if with_peers else {}
        steps = {name: partial(_step, loss, leaves, labels) for name, loss in peers.items()}
        figures[variant] = {
            "exact": _exact(leaves, labels),
            "us": wall_times(steps, torch.cuda.synchronize),
            "megabytes": {name: peak_megabytes(step) for name, step in steps.items()},
        }
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.loss_peers", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    document = [_figures(shape, not arguments.no_peers) for shape in shapes.LOSS]
    arguments.file.write_text(json.dumps(document))
