"""The rotary embedding, without autograd. paddle_kernels has the differentiable forms."""

from paddle_kernels._registered import register

from ._native import rotate

__all__ = ["rotate"]

register(__file__)
