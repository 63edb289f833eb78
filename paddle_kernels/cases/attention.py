"""The attention backward."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ..reference import attention
from .case import Arguments, Case, Choices, Operand, Role, exported


def _problem(choose: Choices) -> Arguments:
    batch, keys, queries = choose.shape
    heads, size = choose.among(4, 1, 6), choose.among(64, 128, 8, 40, 96, 136, 256)
    key_heads, keys = heads // choose.divisor(heads), choose.among(keys, queries)
    return {
        "q": choose.activation(batch, queries, heads, size),
        "k": choose.activation(batch, keys, key_heads, size),
        "v": choose.activation(batch, keys, key_heads, size),
        "out_grad": choose.activation(batch, queries, heads, size),
        "dropout": 0.0,
        "causal": choose.among(True, False),
    }


def _with_forward(problem: Arguments, mask: Any = None, bounds: Any = None) -> Arguments:
    q, k, v = (problem[name].values for name in "qkv")
    out, lse = np.zeros(q.shape), np.zeros((len(q), q.shape[2], q.shape[1]))
    if q.size and k.size:
        device = paddle.get_device()
        paddle.set_device("cpu")
        q, k, v, mask, bounds = (
            t if t is None else paddle.to_tensor(t) for t in (q, k, v, mask, bounds)
        )
        visible = attention.visible_keys(q, k, problem["causal"], bounds)
        out, lse = (result.numpy() for result in attention.attention_ref(q, k, v, visible, mask))
        paddle.set_device(device)
    saved = {"out": Operand(out, problem["q"].dtype, Role.ACTIVATION)}
    return problem | saved | {"softmax_lse": Operand(lse, "float32", Role.CONSTANT)}


def _additive(choose: Choices) -> Arguments:
    problem = _problem(choose)
    if not choose.among(True, False):
        return _with_forward(problem) | {"attn_mask": None}
    (batch, queries, heads, _), keys = problem["q"].values.shape, problem["k"].values.shape[1]
    terms = choose.rng.standard_normal([choose.among(n, 1) for n in (batch, heads, queries, keys)])
    mask = Operand(terms, choose.parameter_dtype(), Role.CONSTANT, optional=True)
    return _with_forward(problem, terms) | {"attn_mask": mask}


def flashmask_bounds(choose: Choices, problem: Arguments, columns: int) -> Any:
    (batch, queries, heads, _), keys = problem["q"].values.shape, problem["k"].values.shape[1]
    bounds = choose.rng.integers(-2, 2 * queries + 1, (batch, choose.divisor(heads), keys, columns))
    run = choose.among(1, 128)  # Where keys share their bounds, whole tiles are hidden.
    return bounds[:, :, np.arange(keys) // run]


def _flashmask(choose: Choices) -> Arguments:
    problem = _problem(choose)
    bounds = flashmask_bounds(choose, problem, choose.among(2, 1 if problem["causal"] else 4))
    indices = choose.indices(bounds, optional=False)
    return _with_forward(problem, bounds=bounds) | {"startend_row_indices": indices}


def _start_rows(choose: Choices) -> Arguments:
    problem = _problem(choose)
    bounds = flashmask_bounds(choose, problem, 1)
    starts = {"attn_mask_start_row_indices": choose.indices(bounds[..., 0], optional=False)}
    return _with_forward(problem, bounds=bounds) | starts | {"attn_mask_start_row": 0}


def _with_seed(name: str) -> Callable[..., Any]:
    function = exported(name, "paddle_bwd_ops")
    return lambda **arguments: function(**arguments, seed_offset=paddle.empty([2], "int64"))


CASES = [
    Case(
        name,
        ["paddle_bwd_ops"],
        _with_seed(name),
        getattr(attention, f"{name}_ref"),
        arguments,
        differentiable=False,
        roundings=4,
        masks_by_multiplying=True,
    )
    for name, arguments in (
        ("flash_attn_bwd", _additive),
        ("flashmask_attn_bwd", _flashmask),
        ("flash_attn_with_sparse_mask_bwd", _start_rows),
    )
]
