"""The gradients of a linear layer's product and sum."""

import paddle
from paddle import Tensor

from .case import Arguments, Case, Choices, exported

_OUTPUTS = 6


def _matmul(choose: Choices) -> Arguments:
    batch, inputs, length = choose.shape
    transpose_x, transpose_y = choose.among(False, True), choose.among(False, True)
    y = choose.rng.standard_normal((_OUTPUTS, inputs) if transpose_y else (inputs, _OUTPUTS))
    return {
        "x": choose.activation(batch, *(inputs, length)[:: 1 if transpose_x else -1]),
        "y": choose.parameter(y, choose.dtype),
        "out_grad": choose.activation(batch, length, _OUTPUTS),
        "transpose_x": transpose_x,
        "transpose_y": transpose_y,
    }


def _matmul_ref(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool
) -> list[Tensor]:
    dx = paddle.matmul(out_grad, y, False, not transpose_y)
    dy = paddle.matmul(x, out_grad, not transpose_x).sum(0)
    return [dx.transpose([0, 2, 1]) if transpose_x else dx, dy.t() if transpose_y else dy]


def _add(choose: Choices) -> Arguments:
    batch, inputs, length = choose.shape
    return {
        "out_grad": choose.activation(batch, length, _OUTPUTS),
        "x": choose.activation(batch, length, inputs),
        "weight": choose.parameter(choose.rng.standard_normal((inputs, _OUTPUTS))),
        "bias": choose.parameter(choose.rng.standard_normal(_OUTPUTS)),
        "axis": choose.among(-1, 2),
    }


def _add_ref(out_grad: Tensor, bias: Tensor, **_: object) -> list[Tensor]:
    return [out_grad, out_grad.sum([0, 1]) if bias.ndim else out_grad.sum()]


CASES = [
    Case(
        name,
        ["paddle_bwd_ops"],
        exported(name, "paddle_bwd_ops"),
        reference,
        arguments,
        differentiable=False,
        roundings=3,
        uses_paddles_kernels=True,
        takes_distributed=True,
    )
    for name, reference, arguments in (
        ("matmul_bwd", _matmul_ref, _matmul),
        ("add_bwd", _add_ref, _add),
    )
]
