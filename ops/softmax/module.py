"""The scaled, masked softmax, without autograd. paddle_kernels has the differentiable forms."""

from paddle_kernels._runtime.loading import open_library

__all__ = ["backward", "forward"]

_native = open_library(__name__, __file__)
backward = _native.backward
forward = _native.forward
