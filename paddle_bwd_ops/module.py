"""PaddleNLP's paddle_bwd_ops: backward passes that can be called directly."""

import sys
from functools import cache
from importlib.util import find_spec

from paddle import Tensor
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from paddle_kernels._runtime.arguments import public
from paddle_kernels._runtime.loading import open_library
from paddle_kernels._runtime.operator import KernelOperator

_native = open_library(__name__, __file__)
_matmul_bwd = KernelOperator(__name__, "matmul_bwd")
_add_bwd = KernelOperator(__name__, "add_bwd")
_flash_attn_bwd = KernelOperator(__name__, "flash_attn_bwd")
_flashmask_attn_bwd = KernelOperator(__name__, "flashmask_attn_bwd")
_flash_attn_with_sparse_mask_bwd = KernelOperator(__name__, "flash_attn_with_sparse_mask_bwd")


@cache
def register_former_name() -> None:
    """Lets graphs that name the operator flash_attn_bwd load. Excludes importing paddlenlp_ops."""
    _native.flash_attn_bwd.register_as("flash_attn_bwd")
    load_op_meta_info_and_register_op(_native.__file__)


# PaddleNLP's paddlenlp_ops registers that name too, and Paddle aborts at a second registration.
if "paddlenlp_ops" not in sys.modules and not find_spec("paddlenlp_ops"):
    register_former_name()


@public
def matmul_bwd(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool
) -> list[Tensor]:
    """Returns the gradients of x and y in paddle.matmul."""
    return _matmul_bwd(x, y, out_grad, transpose_x, transpose_y)


@public
def add_bwd(x: Tensor, weight: Tensor, bias: Tensor, out_grad: Tensor, axis: int) -> list[Tensor]:
    """Returns the gradients of x @ weight and of bias in their sum."""
    return _add_bwd(x, weight, bias, out_grad, axis)


@public
def flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor | None,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, under an optional additive mask."""
    return _flash_attn_bwd(
        q, k, v, out, softmax_lse, seed_offset, attn_mask, out_grad, dropout, causal
    )


@public
def flashmask_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    startend_row_indices: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor | None,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, under a FlashMask."""
    return _flashmask_attn_bwd(
        q, k, v, startend_row_indices, out, softmax_lse, seed_offset, out_grad, dropout, causal
    )


@public
def flash_attn_with_sparse_mask_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask_start_row_indices: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor | None,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
    attn_mask_start_row: int,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, where each key is masked from a start row on."""
    return _flash_attn_with_sparse_mask_bwd(
        q,
        k,
        v,
        attn_mask_start_row_indices,
        out,
        softmax_lse,
        seed_offset,
        out_grad,
        dropout,
        causal,
        attn_mask_start_row,
    )
