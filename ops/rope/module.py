"""The rotary embedding, without autograd. paddle_kernels has the differentiable forms."""

from paddle_kernels._runtime.loading import open_library

__all__ = ["rotate"]

_native = open_library(__name__, __file__)
rotate = _native.rotate
