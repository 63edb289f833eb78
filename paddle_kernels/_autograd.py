"""What the differentiable functions share, on top of Paddle's PyLayer."""

from collections.abc import Iterable, Sequence

import paddle
from paddle import Tensor
from paddle.autograd import PyLayerContext


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if paddle.is_grad_enabled():
        for tensor in tensors:  # Unlike `any`, this does not show in a decoding step's host time.
            if tensor is not None and not tensor.stop_gradient:
                return True
    return False


def save(
    ctx: PyLayerContext,
    inputs: Sequence[Tensor | None],
    *others: Tensor | None,
    keeps_inputs: bool = True,
) -> None:
    """Saves a layer's tensor arguments, in order, and other tensors. Any may be None."""
    # An unused output's gradient is then None; making zeros for it crashes Paddle 2.6's `grad`.
    ctx.set_materialize_grads(False)
    tensors = [*inputs, *others] if keeps_inputs else others
    ctx.present = [tensor is not None for tensor in tensors]
    ctx.frozen = [None if tensor is None else tensor.stop_gradient for tensor in inputs]
    # The hooks that recompute installs refuse None, and give a view back without its strides. So
    # a view is saved as the dense run of memory that it lies in.
    given = [tensor for tensor in tensors if tensor is not None]
    ctx.views = [None if t.is_contiguous() or 0 in t.shape else (t.shape, t.strides) for t in given]
    ctx.save_for_backward(
        *(_memory_of(t) if v else t for t, v in zip(given, ctx.views, strict=True))
    )


def _memory_of(view: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    # Paddle 2.6 can restride only what is contiguous, as a single element is.
    return view[(0,) * view.ndim].as_strided([last + 1], [1], view.offset)


def restore(ctx: PyLayerContext) -> list[Tensor]:
    """Returns what `save` was given, None included."""
    saved = (
        tensor.as_strided(*view, tensor.offset) if view else tensor
        for tensor, view in zip(ctx.saved_tensor(), ctx.views, strict=True)
    )
    return [next(saved) if present else None for present in ctx.present]


def select_gradients(ctx: PyLayerContext, gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """PyLayer wants nothing for an argument that was None, and None for a frozen one."""
    slots = zip(gradients, ctx.frozen, strict=True)
    return tuple(None if frozen else gradient for gradient, frozen in slots if frozen is not None)


def as_dtype(tensor: Tensor | None, dtype: paddle.dtype) -> Tensor:
    """Unlike `astype`, never copies a tensor that already has the dtype."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.astype(dtype)
