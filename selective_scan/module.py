"""PaddleNLP's selective_scan_cuda_pd: the scan's kernels, without autograd."""

from paddle_kernels._runtime.loading import open_library

__all__ = ["bwd", "fwd"]

_native = open_library(__name__, __file__)
bwd = _native.bwd
fwd = _native.fwd
