"""The forwards of the scan, the convolution and the norms, on prompts of a few tokens up."""

from collections.abc import Iterator

import torch

from . import conv, norm, norm_problem, scan, scan_problem, shapes
from .entry_points import Kernels
from .report import Row


def rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    """Each case yields its forward first."""
    torch.manual_seed(0)
    for shape in shapes.SMALL:
        problem = scan_problem.Problem(shape, scan_problem.Variant())
        for layout in shapes.LAYOUTS:
            yield next(scan.case(kernels, "selective_scan", problem, with_peers, [layout]))
            yield next(conv.case(kernels, shape, layout, with_peers))
        for centered in (False, True):
            lines = shape[0] * shape[2], shape[1]
            yield next(norm.case(kernels, lines, norm_problem.Variant(centered), with_peers))
