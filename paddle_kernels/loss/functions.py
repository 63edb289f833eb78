"""The loss's public functions, which check their arguments and settle the dtypes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from .._runtime.amp import WithoutAmp, amp_dtype, as_dtype, matmul_dtype
from .._runtime.arguments import public, require_dense
from .._runtime.loading import require_installed
from .._runtime.operator import KernelOperator
from .criterion import Criterion, SplitCrossEntropy
from .linear import LinearCrossEntropy, Options

require_installed("loss")
_whole = KernelOperator("loss", "cross_entropy")
_split, _linear = SplitCrossEntropy(), LinearCrossEntropy()
_CHUNK_BYTES = 832 << 20


@public
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
) -> Tensor:
    """The fp32 loss of (..., vocabulary) logits, whose last axis `group` splits over its ranks."""
    op = "cross_entropy"
    criterion = Criterion(ignore_index, reduction, label_smoothing, softcap or 0.0, z_loss)
    criterion.check(op)
    if not _is_split(op, group):
        return _unsplit(logits, labels, criterion)
    with WithoutAmp():
        criterion = criterion.split_over(group, logits.shape[-1], logits.place)
        (losses,) = _split(logits, labels, criterion)
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        return losses.sum() / (labels != ignore_index).astype("float32").sum().clip(min=1)


@public
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    transpose_y: bool = False,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: Any = None,
    chunk_bytes: int = _CHUNK_BYTES,
) -> Tensor:
    """`cross_entropy` of x @ weight + bias, which holds `chunk_bytes` of the logits at a time."""
    op = "linear_cross_entropy"
    criterion = Criterion(ignore_index, reduction, label_smoothing, softcap or 0.0, z_loss)
    criterion.check(op)
    options = Options(criterion, transpose_y, chunk_bytes)
    return _linear_outputs(x, weight, bias, labels, options, group)[0]


def mean_and_token_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transpose_y: bool,
    labels: Tensor,
    ignored: int,
    observe: Callable[[Tensor, Tensor], None] | None,
) -> tuple[Tensor, NDArray[Any]]:
    """`linear_cross_entropy` in eager mode, and the values of the tokens that are not ignored."""
    criterion = Criterion(ignored, "mean", 0.0, 0.0, 0.0)
    options = Options(criterion, transpose_y, _CHUNK_BYTES, True, observe)
    loss, losses = _linear_outputs(x, weight, bias, labels, options, None)
    return loss, np.zeros(0) if losses is None else losses.numpy()


def _linear_outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options, group: Any
) -> list[Tensor]:
    op, (criterion, transpose_y, chunk_bytes, *_) = "linear_cross_entropy", options
    require_dense(op, {"x": x, "weight": weight, "labels": labels, "bias": bias})
    _check_head(op, x, weight, labels, bias, transpose_y)
    if chunk_bytes < 1:
        raise ValueError(f"{op}: chunk_bytes must be positive, got {chunk_bytes}")
    is_split, dtype = _is_split(op, group), matmul_dtype(x, amp_dtype() or x.dtype)
    with WithoutAmp():
        x = as_dtype(x, dtype)
        if not paddle.in_dynamic_mode():
            logits = paddle.matmul(x, as_dtype(weight, dtype), False, transpose_y)
            if bias is not None:
                logits = as_dtype(logits, paddle.float32) + as_dtype(bias, paddle.float32)
            return [_unsplit(logits, labels, criterion)]
        if not weight.is_contiguous():  # Paddle's matmul would copy it for every chunk.
            weight, transpose_y = weight.transpose([1, 0]), not transpose_y
            weight = weight if weight.is_contiguous() else weight.clone()
        if is_split:
            criterion = criterion.split_over(group, weight.shape[0 if transpose_y else 1], x.place)
        tokens, options = (
            x.shape[:-1],
            options._replace(criterion=criterion, transpose_y=transpose_y),
        )
        x = x if x.ndim == 2 else x.reshape([-1, x.shape[-1]])
        labels = labels if labels.ndim == 1 else labels.flatten()
        loss, *rest = _linear(x, weight, bias, labels, options)
        is_shaped = criterion.reduction == "none" and len(tokens) != 1
        return [loss.reshape(tokens) if is_shaped else loss, *rest]


def _unsplit(logits: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
    reduces, averages = criterion.reduction != "none", criterion.reduction == "mean"
    return _whole(logits, labels, *criterion.attributes, reduces, averages)[0]


def _is_split(op: str, group: Any) -> bool:
    if group is not None and not isinstance(group, paddle.distributed.collective.Group):
        raise TypeError(
            f"{op}: group must be a paddle.distributed group, got {type(group).__name__}"
        )
    is_split = group is not None and group.nranks > 1
    if is_split and not paddle.in_dynamic_mode():
        raise NotImplementedError(f"{op} needs eager mode with a group")
    return is_split


def _check_head(
    op: str, x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, transpose_y: bool
) -> None:
    def require(holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(f"{op}: {message}")

    def require_shape(name: str, tensor: Tensor, shape: list[int]) -> None:
        pairs = zip(tensor.shape, shape, strict=False)  # In a graph, -1 is an unknown size.
        agrees = tensor.ndim == len(shape) and all(a == b or -1 in (a, b) for a, b in pairs)
        require(agrees, f"{name} must have shape {shape}, got {list(tensor.shape)}")

    require(x.ndim >= 1, "x must have at least 1 axis, got none")
    require(weight.ndim == 2, f"weight must have 2 axes, got shape {list(weight.shape)}")
    (*tokens, hidden), width = x.shape, weight.shape[0 if transpose_y else 1]
    require(0 not in weight.shape, f"weight must not be empty, got shape {list(weight.shape)}")
    require_shape("weight", weight, [width, hidden] if transpose_y else [hidden, width])
    require_shape("labels", labels, [*tokens, 1] if labels.ndim > len(tokens) else tokens)
    if bias is not None:
        require_shape("bias", bias, [width])
    for name, tensor in {"x": x, "weight": weight, "bias": bias, "labels": labels}.items():
        if tensor is None:
            continue
        allowed = ("int32", "int64") if name == "labels" else ("float32", "float16", "bfloat16")
        dtype = convert_dtype(tensor.dtype).replace("uint16", "bfloat16")
        require(dtype in allowed, f"{name} must be {' or '.join(allowed)}, got {dtype}")
        if paddle.in_dynamic_mode() and 0 not in tensor.shape:
            require(tensor._is_initialized(), f"{name} must hold data, got a tensor without memory")
            is_beside = str(tensor.place) == str(x.place)
            require(is_beside, f"{name} must be on {x.place} like x, got {tensor.place}")
