"""A block of experts, with its model's own formula for routing.

Mixtral, Jamba and the Qwen2-MoE of PaddleNLP 3.0.0b1 have a linear router and a loop over experts.
The others inherit a `MoELayer`, whose gate is a layer that does the routing.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer, functional

import paddle_kernels

from .._runtime.amp import as_dtype
from . import experts
from .call import Call
from .families import MOE_GATES
from .stock import is_stock, is_unobserved, kind_of, owner_of, replaced_among, suits_products

_METHODS = ("greedy", "group_limited_greedy", "noaux_tc")
_BYPASSED = ("topkgating", "gate_score_func", "_priority", *(f"_topk_{m}" for m in _METHODS))


def obstacle(block: Layer) -> str | None:
    return (_gate_obstacle(block) if _has_routing_gate(block) else None) or experts.obstacle(block)


def apply(call: Call) -> None:
    if not suits_products(call.input) or call.input.ndim != 3:
        return
    if _has_routing_gate(call.layer):
        # Its own code goes on to add the shared experts and the auxiliary loss.
        base = SimpleNamespace(forward=partial(_routed_by_gate, call.layer))
        call.names["super"] = lambda: base
    else:
        call.replacement = partial(_routed_by_linear, call.input)


def _has_routing_gate(block: Layer) -> bool:
    return hasattr(type(block), "expert_forward")


def _routed_by_linear(x: Tensor, block: Layer, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    family, tokens = kind_of(block).partition(".")[0], x.reshape([-1, x.shape[-1]])
    logits = (block.router if family == "jamba" else block.gate)(tokens)
    normalize = block.norm_topk_prob if family == "qwen2_moe" else family == "mixtral"
    routing = paddle_kernels.moe_route(logits, block.top_k, normalize=bool(normalize))
    y = experts.mixed(block, tokens, *routing)
    if family == "qwen2_moe":
        shared = block.shared_expert(tokens)
        y = y + functional.sigmoid(block.shared_expert_gate(tokens)) * shared
    return y.reshape(x.shape), logits


def _gate_obstacle(block: Layer) -> str | None:
    gate = block.gate
    if not is_unobserved(gate) or kind_of(gate) not in MOE_GATES:
        return "its gate has a hook, or a forward of its own"
    if not is_stock(super(owner_of(block), block).forward):
        return "the forward of its base class has been replaced"
    if gate.drop_tokens:
        return "its gate drops tokens"
    if _scoring(gate) not in ("softmax", "sigmoid"):
        return f"its gate scores with {_scoring(gate)}"
    if gate.topk_method not in _METHODS:
        return f"its topk_method is {gate.topk_method!r}, which PaddleNLP does not know"
    is_grouped = gate.topk_method != "greedy"
    if is_grouped and gate.top_k * gate.n_group > gate.num_experts * gate.topk_group:
        return "it chooses more experts than its top groups have"
    return replaced_among(gate, *_BYPASSED) or replaced_among(block, "expert_forward")


def _scoring(gate: Layer) -> str:
    return vars(gate).get("scoring_func") or "softmax"


def _routed_by_gate(block: Layer, x: Tensor) -> tuple[Tensor, Tensor | None, None]:
    """As `MoELayer.forward`, but for its third result, which no model uses."""
    gate, options = block.gate, dict[str, Any]()
    logits = functional.linear(x, gate.weight)
    if gate.topk_method != "greedy":
        options.update(groups=gate.n_group, top_groups=gate.topk_group)
    if gate.topk_method == "noaux_tc":
        options.update(bias=gate.e_score_correction_bias.detach())
    # PaddleNLP's training and evaluation differ in how they normalise, and in whether they scale.
    normalize = bool(gate.norm_topk_prob) and gate.top_k > 1 and not gate.training
    chosen, shares = paddle_kernels.moe_route(
        logits, gate.top_k, scoring=_scoring(gate), normalize=normalize, **options
    )
    if gate.training and gate.norm_topk_prob:
        shares = shares / shares.sum(-1, keepdim=True).clip(min=paddle.finfo(shares.dtype).eps)
    elif not gate.training and gate.routed_scaling_factor != 1:
        shares = shares * gate.routed_scaling_factor
    is_qwen = kind_of(block).startswith("qwen2_moe")
    has_loss = is_qwen or (block.training and block.alpha > 0)
    loss = _auxiliary_loss(gate, logits, chosen) if has_loss else None
    return experts.mixed(block, x, chosen, shares), loss, None


def _auxiliary_loss(gate: Layer, logits: Tensor, chosen: Tensor) -> Tensor:
    scores, chosen = gate.gate_score_func(logits=logits), as_dtype(chosen, paddle.int64)
    if getattr(gate.config, "seq_aux", False):
        return gate._cal_seq_aux_loss(scores, gate.top_k, chosen)
    is_chosen = functional.one_hot(chosen.flatten(0, 1), gate.num_experts).sum(1)
    return gate._cal_aux_loss(scores.flatten(0, 1), is_chosen)
