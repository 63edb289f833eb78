"""The scaled, masked softmax, without autograd. paddle_kernels has the differentiable forms."""

from paddle_kernels._registered import register

from ._native import backward, forward

__all__ = ["backward", "forward"]

register(__file__)
