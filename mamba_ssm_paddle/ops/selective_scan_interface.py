from paddle_kernels import mamba
from paddle_kernels.patching.mamba import guarded
from paddle_kernels.reference import mamba_inner_ref, selective_scan_ref
from paddle_kernels.scan import selective_scan_fn

mamba_inner_fn = guarded(mamba.mamba_inner_fn, mamba_inner_ref)

__all__ = ["mamba_inner_fn", "mamba_inner_ref", "selective_scan_fn", "selective_scan_ref"]
