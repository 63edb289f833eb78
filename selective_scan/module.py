"""PaddleNLP's selective_scan_cuda_pd: the scan's kernels, without autograd."""

import paddle  # noqa: F401  Its libraries must be loaded before ours.

from ._native import bwd, fwd

__all__ = ["bwd", "fwd"]
