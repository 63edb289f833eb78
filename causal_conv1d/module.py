"""PaddleNLP's causal_conv1d_cuda_pd: the convolution's kernels, without autograd."""

from paddle_kernels._runtime.loading import open_library

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]

_native = open_library(__name__, __file__)
causal_conv1d_bwd = _native.causal_conv1d_bwd
causal_conv1d_fwd = _native.causal_conv1d_fwd
causal_conv1d_update = _native.causal_conv1d_update
