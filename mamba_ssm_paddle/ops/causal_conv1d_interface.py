from paddle_kernels import conv
from paddle_kernels.patching.mamba import guarded
from paddle_kernels.reference import causal_conv1d_ref, causal_conv1d_update_ref

causal_conv1d_fn = guarded(conv.causal_conv1d_fn, causal_conv1d_ref)
causal_conv1d_update = guarded(conv.causal_conv1d_update, causal_conv1d_update_ref)

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]
