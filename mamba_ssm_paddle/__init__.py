"""paddle_kernels under the names that PaddleNLP's Mamba and Jamba import."""

from typing import Any

import paddle_kernels

__all__ = ["mamba_inner_fn", "selective_scan_fn"]


def __getattr__(name: str) -> Any:
    """Looked up on first use, so that an install without Mamba's extensions imports."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(paddle_kernels, name)
