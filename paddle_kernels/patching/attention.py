"""Gives an attention layer's own code `flash_attention`, on key heads that are not repeated."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from .call import Call, View
from .families import JAMBA_ATTENTIONS
from .masks import Mask
from .projections import share_input
from .rotary import SWAP_HEADS
from .stock import is_servable, is_stock, kind_of, owner_of, replaced_among, suits_products

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_GPT, _FORMERS = "gpt.MultiHeadAttention", "formers.LLamaAttention"
_MISTRAL = "mistral.MistralAttention"
_FUNCTION, _REGISTRY = "scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"
_LARGEST_GPU_HEAD = 256


def obstacle(layer: Layer) -> str | None:
    kind, settings = kind_of(layer), vars(layer.config)
    if settings.get("context_parallel_degree", 1) > 1 or settings.get("sep_parallel_degree", 1) > 1:
        return "its sequence is split over ranks"
    if kind == _GPT:
        return replaced_among(layer, "_core_attention", "_flash_attention")
    if kind == _FORMERS:
        chosen = layer.config._attn_implementation
        is_known = is_stock(owner_of(layer).forward.__globals__[_REGISTRY][chosen])
        return None if is_known else f"its attention function {chosen!r} is not the library's"
    return replaced_among(layer, "attn_func", _FUNCTION, "repeat_kv")


def apply(call: Call) -> None:
    given = call.get("attention_mask")
    if (mask := _served_mask(call, given)) is None:
        if isinstance(given, Mask):
            call.set("attention_mask", given.dense)
        return
    layer, settings = call.layer, vars(call.layer)
    attend = partial(
        mask.attend, alibi=call.get("alibi"), dropout=_dropout(call), scale=_scale(call)
    )
    call.set("attention_mask", None)
    if call.kind == _GPT:
        hook = partial(_in_gpt, attend, call.stock.__globals__["seed_guard_context"])
        call.attributes.update(_core_attention=hook, _flash_attention=hook)
        return
    call.attributes |= share_input(call.input, layer, ("q_proj", "k_proj", "v_proj"))
    call.names["repeat_kv"] = lambda heads, _: heads
    if call.kind in JAMBA_ATTENTIONS:
        call.replacement = partial(_jamba_forward, attend)
    elif call.kind == _MISTRAL:  # Only its branch for Paddle's flash attention calls a function.
        call.attributes["config"] = View(layer.config, use_flash_attention=True)
        call.names["F"] = View(paddle.nn.functional, **{_FUNCTION: partial(_in_mistral, attend)})
    elif call.kind == _FORMERS:
        call.names[_REGISTRY] = defaultdict(lambda: partial(_in_formers, attend))
    else:
        hook = partial(_in_llama, attend, settings.get("sequence_parallel", False))
        call.names[_FUNCTION] = call.attributes["attn_func"] = hook


def _served_mask(call: Call, given: Any) -> Mask | None:
    """None if the layer has to run its own code."""
    if call.get("output_attentions") or not _has_kernel(call.layer, call.input):
        return None
    if isinstance(given, Tensor):
        is_additive = is_servable(given) and given.ndim == 4 and given.shape[1] == 1
        given = Mask.of_dense(given) if is_additive else False
    if given is not None:
        has_two = given and "mask" in given.options and call.get("alibi") is not None
        return given if isinstance(given, Mask) and not has_two else None
    # Without a mask Mistral is not causal, and the others are aligned to a cache's first key.
    caches = (call.get("past_key_value"), call.get("past_key_values"))
    if call.kind == _MISTRAL or any(cache is not None for cache in caches):
        return None
    bounds = call.get("attn_mask_startend_row_indices")
    # PaddleNLP reads the bounds only in its flash attention.
    if bounds is None or not (call.kind == _FORMERS or call.layer.config.use_flash_attention):
        return Mask(lambda: None, causal=True)
    if bounds.ndim == 4 and bounds.shape[3] != 1:
        return None
    bounds = bounds if bounds.ndim == 4 else bounds.reshape([0, -1, bounds.shape[-1], 1])
    return Mask(lambda: None, causal=True, startend_row_indices=bounds)


def _has_kernel(layer: Layer, x: Any) -> bool:
    size = vars(layer).get("q_head_dim") or layer.head_dim
    return suits_products(x) and (size <= _LARGEST_GPU_HEAD or not x.place.is_gpu_place())


def _scale(call: Call) -> float | None:
    if call.kind == _GPT:
        # It divides by the root of its coefficient, then multiplies by the whole.
        return (call.layer.config.scale_qk_coeff / call.layer.head_dim) ** 0.5
    return vars(call.layer).get("softmax_scale") or vars(call.layer).get("scaling")


def _dropout(call: Call) -> float:
    layer = call.layer
    if not layer.training or call.kind in ("llama.LlamaAttention", _MISTRAL):
        return 0.0
    if call.kind == _GPT:
        return layer.config.attention_probs_dropout_prob
    reads_config = call.kind.startswith(("qwen2", "mixtral", "deepseek_v2"))
    return (layer.config if reads_config else layer).attention_dropout


def _in_llama(
    attend: Attend, is_flat: bool, q: Tensor, _: object, k: Tensor, v: Tensor, *__: Any, **___: Any
) -> Tensor:
    out = attend(q, k, v)
    return out.flatten(0, 1) if is_flat else out


def _in_gpt(
    attend: Attend, seed_guard: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> Tensor:
    with seed_guard("local_seed"):
        return attend(q, k, v)


def _in_mistral(attend: Attend, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return attend(q, k, v).reshape(q.shape)


def _in_formers(
    attend: Attend, _: Layer, query: Tensor, key: Tensor, value: Tensor, **__: Any
) -> tuple[Tensor, None]:
    return attend(*(heads.transpose(SWAP_HEADS) for heads in (query, key, value))), None


def _jamba_forward(
    attend: Attend,
    layer: Layer,
    hidden_states: Tensor,
    attention_mask: None = None,
    position_ids: object = None,
    past_key_value: Any = None,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, None, Any]:
    q, k, v = (
        project(hidden_states).reshape([0, 0, -1, layer.head_dim])
        for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if past_key_value is not None:
        heads_first = (k.transpose(SWAP_HEADS), v.transpose(SWAP_HEADS))
        cached = past_key_value.update(*heads_first, layer.layer_idx)
        k, v = (heads.transpose(SWAP_HEADS) for heads in cached)
    return layer.o_proj(attend(q, k, v)), None, past_key_value
