from paddle_kernels.conv import causal_conv1d_fn, causal_conv1d_update
from paddle_kernels.reference import causal_conv1d_ref, causal_conv1d_update_ref

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]
