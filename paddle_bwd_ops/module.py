"""PaddleNLP's paddle_bwd_ops: backward passes that can be called directly."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec

import paddle
from paddle import Tensor
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from paddle_kernels._extensions import open_library
from paddle_kernels._registered import run_operator

_native = open_library(__name__, __file__)

# PaddleNLP's paddlenlp_ops registers a flash_attn_bwd too, and Paddle aborts at a second one.
_REGISTERED_AS = {"flash_attn_bwd": "paddle_kernels_flash_attn_bwd"}


def _register_flash_attn_bwd(name: str) -> None:
    _native.register_flash_attn_bwd(name)
    load_op_meta_info_and_register_op(_native.__file__)


@cache
def register_former_name() -> None:
    """Lets graphs that name the operator flash_attn_bwd load. Excludes importing paddlenlp_ops."""
    _register_flash_attn_bwd("flash_attn_bwd")


_register_flash_attn_bwd(_REGISTERED_AS["flash_attn_bwd"])
if "paddlenlp_ops" not in sys.modules and not find_spec("paddlenlp_ops"):
    register_former_name()


@paddle.jit.not_to_static
def _attention(
    name: str, inputs: dict[str, Tensor], attributes: Mapping[str, object]
) -> list[Tensor]:
    if paddle.in_dynamic_mode():
        return getattr(_native, name)(*inputs.values(), *attributes.values())
    outputs = ("q_grad", "k_grad", "v_grad")
    return run_operator(_REGISTERED_AS.get(name, name), inputs, attributes, outputs)


def matmul_bwd(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool
) -> list[Tensor]:
    """Returns the gradients of x and y in paddle.matmul."""
    inputs = {"x": x, "y": y, "out_grad": out_grad}
    attributes = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    return run_operator("matmul_bwd", inputs, attributes, ("x_grad", "y_grad"))


def add_bwd(x: Tensor, weight: Tensor, bias: Tensor, out_grad: Tensor, axis: int) -> list[Tensor]:
    """Returns the gradients of x @ weight and of bias in their sum."""
    inputs = {"x": x, "weight": weight, "bias": bias, "out_grad": out_grad}
    return run_operator("add_bwd", inputs, {"axis": axis}, ("xw_grad", "bias_grad"))


def flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, under an optional additive mask."""
    inputs = {"q": q, "k": k, "v": v, "out": out, "softmax_lse": softmax_lse}
    inputs.update(
        {"seed_offset": seed_offset, "attn_mask@OPTIONAL": attn_mask, "out_grad": out_grad}
    )
    attributes = {"dropout": float(dropout), "causal": causal}
    return _attention("flash_attn_bwd", inputs, attributes)


def flashmask_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    startend_row_indices: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, under a FlashMask."""
    inputs = {"q": q, "k": k, "v": v, "startend_row_indices": startend_row_indices}
    inputs.update(out=out, softmax_lse=softmax_lse, seed_offset=seed_offset, out_grad=out_grad)
    attributes = {"dropout": float(dropout), "causal": causal}
    return _attention("flashmask_attn_bwd", inputs, attributes)


def flash_attn_with_sparse_mask_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask_start_row_indices: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor,
    out_grad: Tensor,
    dropout: float,
    causal: bool,
    attn_mask_start_row: int,
) -> list[Tensor]:
    """Returns the gradients of q, k and v, where each key is masked from a start row on."""
    inputs = {"q": q, "k": k, "v": v, "attn_mask_start_row_indices": attn_mask_start_row_indices}
    inputs.update(out=out, softmax_lse=softmax_lse, seed_offset=seed_offset, out_grad=out_grad)
    attributes = {"dropout": float(dropout), "causal": causal}
    attributes.update(attn_mask_start_row=attn_mask_start_row)
    return _attention("flash_attn_with_sparse_mask_bwd", inputs, attributes)
