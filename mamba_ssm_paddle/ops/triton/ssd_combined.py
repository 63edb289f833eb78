from paddle_kernels.mamba2 import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from paddle_kernels.reference.mamba2 import (
    mamba_chunk_scan_combined_ref,
    mamba_split_conv1d_scan_combined_ref,
)

__all__ = [
    "mamba_chunk_scan_combined",
    "mamba_chunk_scan_combined_ref",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_combined_ref",
]
