"""Keeps a Mamba or Jamba mixer off PaddleNLP's fast path where that would compute something else.

That path turns on by itself once our package is installed. It reads the weights of some layers
instead of calling them, and knows only SiLU.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Conv1D, Layer

import paddle_kernels

from .._runtime.autograd import needs_gradient
from .call import Call
from .families import MIXERS
from .stock import is_plain_linear, is_unobserved, kind_of, kind_of_class, owner_of

_MAMBA = "mamba.MambaMixer"
_WIDEST_CONVOLUTION = 8
_SWAP_LAST = [0, 2, 1]


def obstacle(mixer: Layer) -> str | None:
    is_available = owner_of(mixer).forward.__globals__["is_fast_path_available"]
    is_on = is_available and vars(mixer).get("use_fast_kernels", True)
    return None if is_on else "PaddleNLP's fast path is off"


def apply(call: Call) -> None:
    mixer, cache = call.layer, call.get("cache")
    if cache is None:
        apply_in_graph(call)
        return
    is_decoding = getattr(cache, "seqlen_offset", 0) or getattr(cache, "has_previous_state", False)
    # The kernels that update a state have no gradient.
    if _fault(mixer, False) or (is_decoding and needs_gradient([call.input, mixer.A_log])):
        call.replacement = _through_layers


def apply_in_graph(call: Call) -> None:
    if _fault(call.layer, call.layer.training) or call.layer.conv_kernel_size > _WIDEST_CONVOLUTION:
        call.replacement = _through_layers


def _fault(mixer: Layer, is_one_operator: bool) -> str | None:
    """What the fast path would get wrong. In training, Mamba's is one operator."""
    act = mixer.act
    is_silu = is_unobserved(act) and type(act).__name__ == "SiLUActivation"
    if not is_silu or mixer.activation not in ("silu", "swish"):
        return "would use SiLU in place of the mixer's activation"
    if not is_unobserved(mixer.conv1d) or owner_of(mixer.conv1d) is not Conv1D:
        return "would bypass the adapter or hook on conv1d"
    if mixer.conv1d.weight.dtype == paddle.float64:
        return "takes no float64"
    if kind_of_class(_mixer_class(mixer)) != _MAMBA:
        return None
    for name in ("x_proj", "dt_proj", "out_proj") if is_one_operator else ("dt_proj",):
        linear = getattr(mixer, name)
        if not is_plain_linear(linear) and not getattr(linear, "merged", False):  # LoRA's flag.
            return f"would bypass the adapter or hook on {name}"
    return None


def _mixer_class(layer: object) -> Any:
    return next((base for base in type(layer).__mro__ if kind_of_class(base) in MIXERS), None)


def _through_layers(mixer: Layer, hidden_states: Tensor, cache: object = None) -> Tensor:
    """The mixer's formula, with each of its layers called and only the scan ours."""
    if cache is not None or hidden_states.dtype == paddle.float64:
        return mixer.slow_forward(hidden_states, cache)
    x, gate = mixer.in_proj(hidden_states).transpose(_SWAP_LAST).chunk(2, axis=1)
    x = mixer.act(mixer.conv1d(x)[..., : hidden_states.shape[1]])
    sizes = [mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size]
    delta, B, C = paddle.split(mixer.x_proj(x.transpose(_SWAP_LAST)), sizes, axis=-1)
    if kind_of(mixer) != _MAMBA:
        delta, B, C = mixer.dt_layernorm(delta), mixer.b_layernorm(B), mixer.c_layernorm(C)
    delta, B, C = (tensor.transpose(_SWAP_LAST) for tensor in (mixer.dt_proj(delta), B, C))
    A = -mixer.A_log.astype("float32").exp()
    y = paddle_kernels.selective_scan_fn(x, delta, A, B, C, mixer.D, delta_softplus=True)
    return mixer.out_proj((y * mixer.act(gate)).transpose(_SWAP_LAST))


def guarded(function: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    """The function as PaddleNLP's mixers import it, which is safe in a model that is not patched.

    The arguments do not show an adapter, so it looks at the mixer that calls it.
    """
    is_one_operator = function.__name__ == "mamba_inner_fn"

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1)
        is_fast_path = caller.f_code.co_name == "cuda_kernels_forward"
        mixer = caller.f_locals.get("self") if is_fast_path else None
        if mixer is None or not _mixer_class(mixer):
            return function(*arguments, **keywords)
        if fault := _fault(mixer, is_one_operator):
            raise RuntimeError(
                f"{type(mixer).__name__}: PaddleNLP's fast path {fault}. Call "
                "paddle_kernels.patch(model), or turn that path off with PADDLE_KERNELS_MAMBA=0"
            )
        is_too_wide = mixer.conv_kernel_size > _WIDEST_CONVOLUTION
        return (reference if is_too_wide else function)(*arguments, **keywords)

    return paddle.jit.not_to_static(call)
