"""Runs a block's own code on a ResidualSum in place of its input, which fuses its additions.

The block's norms are bypassed, and so is the block itself when its stack calls it. Neither happens
if user code could look on, so that code only ever sees tensors.
"""

from functools import partial
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from . import norms
from .call import Call
from .families import BLOCK_NORMS, NORMS
from .residual_sum import ResidualSum
from .stock import is_servable, is_unobserved, kind_of, owner_of, switches_of


def obstacle(block: Layer) -> str | None:
    kind = kind_of(block)
    if kind == "gpt.GPTDecoderLayer" and (
        block.config.use_fused_dropout_add or not block.config.normalize_before
    ):
        return "its additions do not come just before its norms"
    for name in BLOCK_NORMS[kind]:
        norm = getattr(block, name)
        if not is_unobserved(norm) or kind_of(norm) not in NORMS or norms.obstacle(norm):
            return f"its {name} has a hook, or is not the library's"
    return None


def apply(call: Call) -> None:
    block, stream = call.layer, call.input
    if not isinstance(stream, ResidualSum):
        if not is_servable(stream):
            return
        in_fp32 = vars(block).get("residual_in_fp32", False)
        call.set(call.input_name, ResidualSum(stream, in_fp32=in_fp32))
    for name in BLOCK_NORMS[call.kind]:
        call.attributes[name] = partial(_add_and_normalize, getattr(block, name))
    if call.kind == "mamba.MambaBlock":
        call.replacement = _mamba_block
    call.finish = _as_tensors


def apply_to_stack(call: Call) -> None:
    """Leaves each block's last addition to the next block's first norm."""
    stack = call.layer
    config = stack.config
    recomputes = getattr(stack, "enable_recompute", config.recompute_granularity is not None)
    if recomputes or call.get("output_hidden_states") or config.output_hidden_states:
        return
    blocks = list(stack.layers)
    if blocks and all(map(_can_be_bypassed, blocks)):
        *earlier, last = blocks
        handing_on = [partial(_run_block, block, True) for block in earlier]
        call.attributes["layers"] = [*handing_on, partial(_run_block, last, False)]


def _can_be_bypassed(block: Layer) -> bool:
    return "residual_norm" in switches_of(block) and is_unobserved(block) and not obstacle(block)


def _run_block(block: Layer, hands_on: bool, /, *arguments: Any, **keywords: Any) -> Any:
    call = Call(block, owner_of(block), *arguments, **keywords)
    apply(call)
    if hands_on:
        call.finish = None
    return call.run()


def _add_and_normalize(norm: Layer, stream: ResidualSum) -> Tensor:
    if stream.pending is None:
        return norm(stream.base)
    y, total = norms.normalize(
        norm, stream.pending, residual=stream.base, residual_in_fp32=stream.in_fp32
    )
    stream.settle(total)
    return y


def _as_tensors(outputs: Any) -> Any:
    return (outputs[0].value(), *outputs[1:]) if isinstance(outputs, tuple) else outputs.value()


def _mamba_block(block: Layer, hidden_states: ResidualSum, cache: object = None) -> ResidualSum:
    """The block's own code casts its input, which the norm and the sum do here."""
    return hidden_states + block.mixer(block.norm(hidden_states), cache=cache)
