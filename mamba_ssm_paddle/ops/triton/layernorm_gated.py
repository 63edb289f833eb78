from paddle_kernels.norm import rmsnorm_fn

__all__ = ["rmsnorm_fn"]
