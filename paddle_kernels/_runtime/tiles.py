"""The stored layout of a quantised weight's codes (ops/gemm/weight_only.h), on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE_COLUMNS, TILE_WORDS = 16, 128


def codes_shape(shape: tuple[int, int], bits: int) -> list[int]:
    return [-(-shape[1] // TILE_COLUMNS), -(-shape[0] // (256 // bits)), TILE_WORDS]


def fields_of(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """Each element of the last axis becomes its unsigned fields, low bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], -1).reshape(*words.shape[:-1], 2 * octets.shape[-1])


def pack(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """From a (rows, columns) matrix of unsigned codes."""
    (rows, columns), depth = codes.shape, 256 // bits
    across, down, _ = shape = codes_shape((rows, columns), bits)
    padded = np.zeros((down * depth, across * TILE_COLUMNS), np.uint8)
    padded[:rows, :columns] = codes
    # Rows are (tile, word, eighth, lane of four, half word); columns (tile, upper, lane of eight).
    split = padded.reshape(down, 4, depth // 32, 4, 2, across, 2, 8)
    fields = split.transpose(5, 0, 7, 3, 1, 4, 2, 6).flatten()
    octets = fields if bits == 8 else fields[::2] | fields[1::2] << 4
    return octets.view(np.int32).reshape(shape)


def unpack(words: NDArray[Any], shape: tuple[int, int], bits: int) -> NDArray[Any]:
    (across, down, _), depth = words.shape, 256 // bits
    fields = fields_of(words, bits).reshape(across, down, 8, 4, 4, 2, depth // 32, 2)
    padded = fields.transpose(1, 4, 6, 3, 5, 0, 7, 2).reshape(down * depth, across * TILE_COLUMNS)
    return padded[: shape[0], : shape[1]]
