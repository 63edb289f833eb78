"""Norms across widths and the convolution across lengths, in each dtype, to show any cliff."""

from collections.abc import Iterator

import torch

from . import conv, norm, shapes
from .entry_points import Kernels
from .norm_problem import Variant
from .report import Row

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    for dtype in _DTYPES:
        for centered in (False, True):
            for shape in shapes.NORM_SWEEP:
                yield from norm.case(kernels, shape, Variant(centered, dtype), with_peers)
        for layout in shapes.LAYOUTS:
            for lengths in shapes.CONV_SWEEP:
                yield from conv.case(kernels, lengths, layout, with_peers, dtype)
