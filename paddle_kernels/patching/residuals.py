"""Runs a block's own code on a ResidualSum in place of its input, which fuses its additions."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from . import norms
from .families import BLOCK_NORMS, NORMS, given_forward, kind_of
from .residual_sum import ResidualSum

# The blocks whose last addition may be left to the next block, in the stack that is running.
_handing_on: ContextVar[frozenset[Layer]] = ContextVar("handing_on", default=frozenset())


def norms_of(block: Layer) -> list[Layer]:
    return [getattr(block, name) for name in BLOCK_NORMS[str(kind_of(block))]]


def applies_to(block: Layer) -> bool:
    if kind_of(block) == "gpt.GPTDecoderLayer" and (
        block.config.use_fused_dropout_add or not block.config.normalize_before
    ):
        return False
    usable = (None, norms.forward, norms.forward_with_residual)
    return all(kind_of(norm) in NORMS and given_forward(norm) in usable for norm in norms_of(block))


def block_forward(block: Layer, hidden_states: Any, *arguments: Any, **keywords: Any) -> Any:
    if not _can_fuse(hidden_states):
        return type(block).forward(block, hidden_states, *arguments, **keywords)
    stream = hidden_states
    if not isinstance(stream, ResidualSum):
        stream = ResidualSum(stream, in_fp32=getattr(block, "residual_in_fp32", False))
    forward = _mamba_block if kind_of(block) == "mamba.MambaBlock" else type(block).forward
    outputs = forward(block, stream, *arguments, **keywords)
    if block in _handing_on.get():
        return outputs
    return (outputs[0].value(), *outputs[1:]) if isinstance(outputs, tuple) else outputs.value()


def stack_forward_of(stack: Layer) -> Callable[..., Any]:
    original = type(stack).forward

    def forward(stack: Layer, *arguments: Any, **keywords: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return original(stack, *arguments, **keywords)
        token = _handing_on.set(_blocks_that_hand_on(stack, arguments, keywords))
        try:
            return original(stack, *arguments, **keywords)
        finally:
            _handing_on.reset(token)

    # PaddleNLP drops the keywords that it does not find in a model's signature.
    vars(update_wrapper(forward, original))["__signature__"] = inspect.signature(original)
    return forward


def _can_fuse(hidden_states: Tensor | ResidualSum) -> bool:
    if isinstance(hidden_states, ResidualSum):
        return True
    return paddle.in_dynamic_mode() and hidden_states.dtype != paddle.float64


def _mamba_block(block: Layer, stream: ResidualSum, cache: object = None) -> ResidualSum:
    """The block's own code casts its input, which the norm and the sum do here."""
    return stream + block.mixer(block.norm(stream), cache=cache)


def _blocks_that_hand_on(
    stack: Layer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> frozenset[Layer]:
    """None where recompute, a hook or the caller would see what passes between two blocks."""
    if len(arguments) > 1:
        call = inspect.signature(type(stack).forward).bind(stack, *arguments, **keywords)
        keywords = dict(call.arguments)
    shows_states = keywords.get("output_hidden_states") or stack.config.output_hidden_states
    blocks = list(stack.layers)
    if shows_states or stack.enable_recompute or not all(map(_is_unobserved, blocks)):
        return frozenset()
    return frozenset(blocks[:-1]) - {blocks[-1]}


def _is_unobserved(block: Layer) -> bool:
    has_hooks = block._forward_pre_hooks or block._forward_post_hooks
    return given_forward(block) is block_forward and not has_hooks
