from paddle_kernels.mamba import mamba_inner_fn
from paddle_kernels.reference import mamba_inner_ref, selective_scan_ref
from paddle_kernels.scan import selective_scan_fn

__all__ = ["mamba_inner_fn", "mamba_inner_ref", "selective_scan_fn", "selective_scan_ref"]
