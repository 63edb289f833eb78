from paddle_kernels.mamba2 import Mamba2

__all__ = ["Mamba2"]
