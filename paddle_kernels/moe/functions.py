"""Routing, products with each row's own expert, and the experts' whole MLP."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._activation import epilogue_code
from .._runtime.amp import WithoutAmp, amp_dtype, as_dtype
from .._runtime.arguments import public
from .._runtime.loading import require_installed
from .._runtime.operator import KernelOperator
from ..weight_only.weight import QuantizedWeight
from .arguments import flattened
from .operator import ExpertOperator

require_installed("moe")
_route = KernelOperator("moe", "moe_route")
_grouped = KernelOperator("moe", "grouped_matmul")
_mlp = KernelOperator("moe", "moe_mlp")

EachExpert = Sequence[Tensor | QuantizedWeight]


@public
def moe_route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = False,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's k best experts (int32), best first, and their scores (float32).

    `bias` counts only towards the choice. With `groups`, that is made within the `top_groups` best
    runs of experts.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f'moe_route: scoring must be "softmax" or "sigmoid", got {scoring!r}')
    if (groups is None) != (top_groups is None) or groups == 0:
        raise ValueError(
            "moe_route: groups and top_groups must both be positive, or both None, "
            f"got {groups} and {top_groups}"
        )
    options = scoring == "sigmoid", normalize, groups or 0, top_groups or 0
    shares, experts = _route(logits, bias, k, *options)
    return experts, shares


@public
def grouped_matmul(
    x: Tensor,
    weights: Tensor | EachExpert,
    ends: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(x @ weights[e] + bias[e]) for the rows from ends[e - 1] up to ends[e].

    Rows after the last end give zeros.
    """
    epilogue = epilogue_code("grouped_matmul", activation)
    return _run("grouped_matmul", _grouped, x, (ends, bias), {"weights": weights}, epilogue)


@public
def moe_mlp(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    gate: Tensor | EachExpert,
    up: Tensor | EachExpert | None,
    down: Tensor | EachExpert,
    activation: str | None = "silu",
) -> Tensor:
    """The sum over a token's experts of share * (activation(x @ gate) * (x @ up)) @ down.

    An expert of -1 is skipped. Without `up`, gate's outputs are those of both.
    """
    weights = {"gate": gate, "up": up, "down": down}
    epilogue = epilogue_code("moe_mlp", activation)
    return _run("moe_mlp", _mlp, x, (experts, shares), weights, epilogue)


def _run(
    op: str,
    kernel: KernelOperator,
    x: Tensor,
    others: Sequence[Tensor | None],
    weights: dict[str, Any],
    epilogue: int,
) -> Tensor:
    dtype = amp_dtype() or x.dtype
    # Tensor cores need both factors in one dtype. fp32 runs on the CPU, which reads any.
    weight_dtype = dtype if dtype in (paddle.float16, paddle.bfloat16) else None
    with WithoutAmp():
        flat = [flattened(op, name, given, weight_dtype) for name, given in weights.items()]
        tensors = [as_dtype(x, dtype), *others, *(t for _, own in flat for t in own)]
        return ExpertOperator(kernel, [form for form, _ in flat])(*tensors, epilogue)[0]
