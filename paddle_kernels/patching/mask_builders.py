"""Has a model pass its layers a `Mask` in place of the dense one that it would build."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import Layer

from . import attention
from .call import Call, View
from .families import BLOCK_NORMS
from .masks import Mask
from .stock import is_stock, is_unobserved, kind_of, replaced_among, switches_of

_BUILDER = "_prepare_decoder_attention_mask"
_FORMERS_BUILDER = "create_causal_mask_and_row_indices"


def apply(call: Call) -> None:
    model = call.layer
    if call.kind == "gpt.GPTModel":
        if is_unobserved(model.decoder) and _all_take_masks(model.decoder):
            _apply_to_gpt(call)
        return
    if replaced_among(model, _BUILDER, _FORMERS_BUILDER) or not _all_take_masks(model):
        return
    is_given = call.get("attention_mask") is not None
    is_mistral = call.kind == "mistral.MistralModel"
    call.attributes[_BUILDER] = partial(_build, getattr(model, _BUILDER), is_given, is_mistral)
    call.names["is_casual_mask"] = lambda _: False  # Or the model would drop the mask.
    if is_stock(build := call.stock.__globals__.get(_FORMERS_BUILDER)):
        eager = View(model.config, _attn_implementation="eager")  # It always asks for a mask.
        call.names[_FORMERS_BUILDER] = lambda **keywords: build(**keywords | {"config": eager})


def _all_take_masks(stack: Layer) -> bool:
    for block in stack.layers:
        if not is_unobserved(block) or (kind := kind_of(block)) not in BLOCK_NORMS:
            return False
        if kind == "jamba.JambaMambaDecoderLayer":
            continue
        layer = block.self_attn
        is_ours = is_unobserved(layer) and "attention" in switches_of(layer)
        if not is_ours or attention.obstacle(layer):
            return False
    return True


def _padding(mask: Tensor) -> NDArray[Any] | None:
    """Which keys are kept. The families differ on any other mask than a matrix of 0 and 1."""
    if mask.ndim != 2:
        return None
    keeps = (values := mask.numpy()) == 1
    return keeps if (keeps == values).all() else None


def _build(
    stock: Callable[..., Tensor],
    is_given: bool,
    is_mistral: bool,
    /,
    attention_mask: Tensor,
    input_shape: tuple[int, int],
    *arguments: Any,
    **keywords: Any,
) -> Mask:
    dense = partial(stock, attention_mask, input_shape, *arguments, **keywords)
    if not is_given:
        return Mask(dense, causal=True)
    if (keeps := _padding(attention_mask)) is None:
        return Mask.of_dense(dense())
    mask = Mask.of_padding(keeps, input_shape[1], attention_mask.place, dense)
    if mask.blind and is_mistral:  # It hides the future with -inf.
        mask.blind.options["causal"] = True
        mask.blind.keys = keeps.shape[1] - input_shape[1] + mask.blind.rows.stop
    return mask


class _Triangle:
    """Stands for GPT's causal table, and notes which part the model takes."""

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        self.index = index
        return paddle.zeros([1])


class _Decoder(View):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.decode(*arguments, **keywords)


def _apply_to_gpt(call: Call) -> None:
    """GPT builds its mask inline, so it is given nothing to build it from."""
    model, given, triangle = call.layer, call.get("attention_mask"), _Triangle()
    if given is not None and (keeps := _padding(given)) is None:
        return

    def dense() -> Tensor:
        visible = model.bias[triangle.index]
        if given is not None:
            visible = visible * given.astype(visible.dtype)[:, None, None]
        return (visible.astype("float32") - 1) * 1e4

    def decode(hidden_states: Tensor, /, **keywords: Any) -> Any:
        mask, queries = Mask(dense, causal=True), triangle.index[2]
        if given is not None and keeps is not None:
            mask = Mask.of_padding(keeps, queries.stop - queries.start, given.place, dense)
        if mask.blind:
            mask.blind.keeps_scores = True
        return model.decoder(hidden_states, **keywords | {"attention_mask": mask})

    call.set("attention_mask", None)
    call.attributes.update(bias=triangle, decoder=_Decoder(model.decoder, decode=decode))
