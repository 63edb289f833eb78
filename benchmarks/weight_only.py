"""The product with int4 and int8 weights, beside Humming, bf16 cuBLAS and the memory floor."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from . import shapes
from .checks import check, normal, poisoned_like
from .entry_points import Kernels
from .report import Row
from .timing import floors, measure

_FORMS = {"int4, groups of 128": (4, 128), "int8, by column": (8, 0)}


def _humming(weight: torch.Tensor, bits: int, group_size: int) -> Any:
    from humming.layer import HummingLayer

    config = {"dtype": f"uint{bits}", **({"group_size": group_size} if group_size else {})}
    sizes = {"shape_k": weight.shape[0], "shape_n": weight.shape[1]}
    layer = HummingLayer(**sizes, weight_config=config, torch_dtype=weight.dtype).cuda()
    layer.load_from_unquantized(weight.T.contiguous())
    layer.transform()
    return layer


def quantized(
    kernels: Kernels, weight: torch.Tensor, bits: int, group_size: int
) -> tuple[dict[str, Any], torch.Tensor]:
    """The fields that describe it, and its values in float64, which do not depend on the layout."""
    inputs, outputs = weight.shape
    size = group_size or inputs
    tiles = -(-outputs // 16), -(-inputs * bits // 256), 128
    scales = weight.new_empty(-(-inputs // size), outputs)
    fields: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "bits": bits}
    fields.update(group_size=group_size, scales=scales, codes=weight.new_empty(tiles).int())
    kernels.bind("quantize_weight", **fields, weight=weight)
    steps, most = scales.repeat_interleave(size, 0)[:inputs].float(), 2 ** (bits - 1) - 1
    return fields, (weight / steps).round().clamp(-most, most).double() * steps


def _rows(
    kernels: Kernels,
    peer_names: Sequence[str],
    shape: tuple[int, int],
    form: str,
    counts: Sequence[int],
) -> Iterator[Row]:
    weight = normal(*shape)
    fields, exact = quantized(kernels, weight, *_FORMS[form])
    peers = {"cublas": partial(torch.matmul, other=weight)} if "cublas" in peer_names else {}
    if "humming" in peer_names:
        peers["humming"] = _humming(weight, *_FORMS[form])
    for tokens in counts:
        x = normal(tokens, shape[0])
        y = poisoned_like(x.new_empty(tokens, shape[1]))
        ours = kernels.bind("weight_only_forward", ["y"], **fields, tokens=tokens, x=x, y=y)
        check("weight_only", {"y": y}, [x.double() @ exact])
        # The floor reads half of the bytes, and writes as many.
        half = x.new_empty(sum(t.nbytes for t in (x, y, fields["codes"], fields["scales"])) // 4)
        calls = {name: partial(peer, x) for name, peer in peers.items()}
        labels = "weight_only", "fwd", (tokens, *shape), form
        yield measure(labels, ours, floors(half, half)[0], calls)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    peers = ("cublas", "humming") if with_peers else ()
    for shape, form in product(shapes.WEIGHT_ONLY, _FORMS):
        yield from _rows(kernels, peers, shape, form, shapes.WEIGHT_ONLY_TOKENS)


def sweep_rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    """On both sides of each change of the kernel's shape, and at Qwen's widths."""
    peers = ("cublas",) if with_peers else ()
    for shape, form in product((shapes.WEIGHT_ONLY[0], *shapes.QWEN_WEIGHTS), _FORMS):
        yield from _rows(kernels, peers, shape, form, shapes.WEIGHT_SWEEP_TOKENS)
