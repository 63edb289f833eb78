"""paddle_kernels under the names that PaddleNLP's Mamba and Jamba import."""

from .ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn

__all__ = ["mamba_inner_fn", "selective_scan_fn"]
