"""PaddleNLP's causal_conv1d_cuda_pd: the convolution's kernels, without autograd."""

import paddle  # noqa: F401  Its libraries must be loaded before ours.

from ._native import causal_conv1d_bwd, causal_conv1d_fwd, causal_conv1d_update

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]
