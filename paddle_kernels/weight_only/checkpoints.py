"""Reads the layouts of other quantisers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from .._runtime.tiles import fields_of
from .fields import FLOATS, check_format, checked

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The field that holds each of eight columns.


class Unpacked(NamedTuple):
    bits: int
    group_size: int | None
    codes: NDArray[Any]  # (inputs, outputs)
    scales: Tensor
    zeros: NDArray[Any] | None = None
    order: NDArray[Any] | None = None


def read_paddle(weight: Tensor, scale: Tensor, bits: int, arch: int) -> Unpacked:
    op = "from_paddle"
    check_format(op, bits, None)
    if arch not in (70, 75, 80, 86, 89, 90, 100):
        raise ValueError(f"{op}: arch must be one that weight_quantize takes, got {arch!r}")
    stored = checked(op, "weight", weight, [None, None], ["int8"]).numpy()
    inputs, outputs, per_short = stored.shape[1], len(stored) * 8 // bits, 16 // bits
    if inputs % 64 or outputs % 16:
        raise ValueError(f"{op}: weight must hold tiles of 64 x 16, got {inputs} x {outputs}")
    is_grouped = getattr(scale, "ndim", 1) == 2
    scales = checked(op, "scale", scale, [*[None] * is_grouped, outputs], FLOATS)
    scales = scales.reshape([-1, outputs])
    sizes = {-(-inputs // 128): 128, inputs // 64: 64, 1: None}
    if len(scales) not in sizes:
        raise ValueError(
            f"{op}: scale must have a row for each 64 or 128 inputs, got {len(scales)}"
        )
    fields = fields_of(stored, bits)
    if arch == 70:
        codes = fields.reshape(inputs, -1, 2, per_short).swapaxes(2, 3)
    else:
        split = fields.reshape(-1, inputs // 64, per_short, 8 // per_short, 8, per_short)
        codes = split.transpose(1, 3, 5, 4, 0, 2)
    return Unpacked(bits, sizes[len(scales)], codes.reshape(inputs, outputs), scales)


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bits: int,
    group_size: int | None,
    checkpoint_format: str,
) -> Unpacked:
    op, group_size = "from_gptq", None if group_size == -1 else group_size
    check_format(op, bits, group_size)
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"{op}: checkpoint_format must be 'gptq' or 'gptq_v2', got {checkpoint_format!r}"
        )
    codes = fields_of(checked(op, "qweight", qweight, [None, None], ["int32"]).numpy().T, bits).T
    scales, words = _group_tensors(op, codes, qzeros, scales, bits, group_size)
    if checkpoint_format == "gptq":  # It takes 1 from each field of a word at once, with borrows.
        words = words + np.int32(0x11111111 if bits == 4 else 0x01010101)
    zeros, middle = fields_of(words, bits)[:, : codes.shape[1]], 2 ** (bits - 1)
    mislabelled = middle + 1 if checkpoint_format == "gptq" else middle - 1
    if zeros.size >= 64 and (zeros == mislabelled).all():
        raise ValueError(
            f"{op}: all of qzeros would be {mislabelled}, not {middle}, so checkpoint_format is "
            f"not {checkpoint_format!r}"
        )
    order = None if g_idx is None else _order(g_idx, len(codes), group_size)
    codes = codes if order is None else codes[order]
    return Unpacked(bits, group_size, codes, scales, _unless_middle(zeros, bits), order)


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None) -> Unpacked:
    def columns(words: NDArray[Any]) -> NDArray[Any]:
        fields = fields_of(words, 4)
        return fields.reshape(*words.shape, 8)[..., _AWQ_PLACES].reshape(fields.shape)

    op, group_size = "from_awq", None if group_size == -1 else group_size
    check_format(op, 4, group_size)
    codes = columns(checked(op, "qweight", qweight, [None, None], ["int32"]).numpy())
    scales, words = _group_tensors(op, codes, qzeros, scales, 4, group_size)
    return Unpacked(4, group_size, codes, scales, _unless_middle(columns(words), 4))


def _group_tensors(
    op: str, codes: NDArray[Any], qzeros: Tensor, scales: Tensor, bits: int, group_size: int | None
) -> tuple[Tensor, NDArray[Any]]:
    groups, outputs = -(-len(codes) // group_size) if group_size else 1, codes.shape[1]
    words = checked(op, "qzeros", qzeros, [groups, -(-outputs * bits // 32)], ["int32"])
    return checked(op, "scales", scales, [groups, outputs], FLOATS), words.numpy()


def _unless_middle(zeros: NDArray[Any], bits: int) -> NDArray[Any] | None:
    return None if (zeros == 2 ** (bits - 1)).all() else np.ascontiguousarray(zeros)


def _order(g_idx: Tensor, inputs: int, group_size: int | None) -> NDArray[Any] | None:
    """The inputs sorted by their group, unless they are already."""
    groups = checked("from_gptq", "g_idx", g_idx, [inputs], ["int32", "int64"]).numpy()
    order, rows = np.argsort(groups, kind="stable"), np.arange(inputs)
    if (groups[order] != rows // (group_size or inputs)).any():
        raise ValueError(f"from_gptq: g_idx must put {group_size or inputs} inputs in each group")
    return None if (order == rows).all() else order.astype(np.int32)
