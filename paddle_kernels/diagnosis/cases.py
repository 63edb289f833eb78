"""A small random problem for each operator, with its reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_kernels as pk

Function = Callable[..., Any]
_CONV, _SCAN = "causal_conv1d_cuda_pd", "selective_scan_cuda_pd"
_SEQUENCES, _ROWS, _HEADS = (2, 24, 50), (3, 5, 264), (2, 70, 4, 64)


@dataclass
class Case:
    """Both functions take one tensor for each shape."""

    name: str
    extensions: list[str]
    function: Function
    reference: Function
    shapes: list[tuple[int, ...]]
    differentiable: bool = True
    # Not every build of Paddle has its own arithmetic in half precision, so these run in fp32.
    uses_paddles_kernels: bool = False


def _ours(module: str, name: str, *rest: object) -> Function:
    """Looks the function up when it is called, as its extension may be missing."""
    return lambda *tensors: getattr(import_module(module), name)(*tensors, *rest)


def _twins(name: str, call: Function) -> tuple[Function, Function]:
    """`call` takes the function of that name or its reference, and then the tensors."""
    reference = getattr(pk, f"{name.removesuffix('_fn')}_ref")
    return lambda *tensors: call(getattr(pk, name), *tensors), partial(call, reference)


def _like(model: Tensor, values: Any) -> Tensor:
    """A constant that is exact in fp32, on the model's device."""
    dtype = "float64" if model.dtype == paddle.float64 else "float32"
    return paddle.to_tensor(np.float32(values).astype(dtype), place=model.place)


def _rates(model: Tensor) -> Tensor:
    return _like(model, -np.linspace(0.1, 3, 24 * 16).reshape(24, 16))


def _angles(model: Tensor) -> Any:
    return np.arange(model.shape[0])[:, None] * np.geomspace(1, 1e-3, 32)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Causal attention's output and log-sum-exp."""
    q, k, v = (tensor.transpose([0, 2, 1, 3]) for tensor in (q, k, v))
    scores = paddle.matmul(q, k, transpose_y=True) * q.shape[3] ** -0.5
    weights = scores.exp() * _like(q, np.tri(q.shape[2]))
    totals = weights.sum(3, keepdim=True)
    return paddle.matmul(weights / totals, v).transpose([0, 2, 1, 3]), totals.squeeze(3).log()


def _gradients(forward: Function, *tensors: Tensor) -> list[Tensor]:
    *inputs, dout = (tensor.detach() for tensor in tensors)
    for tensor in inputs:
        tensor.stop_gradient = False
    with paddle.enable_grad():
        return paddle.grad([forward(*inputs)], inputs, [dout])


def _attention_backward(name: str, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Any:
    device = paddle.get_device()
    paddle.set_device("cpu")
    out, lse = _attention(*(t.astype("float32").cpu() for t in (q, k, v)))
    seed = paddle.zeros([2], "int64")
    paddle.set_device(device)
    out, lse = (paddle.to_tensor(tensor.numpy()) for tensor in (out, lse))
    never = paddle.to_tensor(np.full((len(q), 1, q.shape[1], 1), q.shape[1], "int32"))
    arguments = {
        "flash_attn_bwd": (out, lse, seed, None, dout, 0, True),
        "flashmask_attn_bwd": (never, out, lse, seed, dout, 0, True),
        "flash_attn_with_sparse_mask_bwd": (never[..., 0], out, lse, seed, dout, 0, True, 0),
    }
    return _ours("paddle_bwd_ops", name)(q, k, v, *arguments[name])


def _mixer(mixer: Function, xz: Tensor, *weights: Tensor) -> Tensor:
    """Keeps the projections' results near 1."""
    conv, x_proj, delta_proj, out_proj = (w / 8 for w in weights)
    return mixer(xz, conv, None, x_proj, delta_proj, out_proj, None, _rates(xz))


def all_cases() -> list[Case]:
    def twins(name: str, extension: str, call: Function, *shapes: tuple[int, ...]) -> Case:
        return Case(name, [extension], *_twins(name, call), [*shapes], "update" not in name)

    width, selection = _ROWS[-1:], (2, 16, 50)
    cases = [
        twins("rms_norm", "fused_ln", lambda f, x, w, r: f(x, w, residual=r), _ROWS, width, _ROWS),
        twins(
            "layer_norm",
            "fused_ln",
            lambda f, x, w, b, g: f(x, w, b, gate=g),
            _ROWS,
            width,
            width,
            _ROWS,
        ),
        twins(
            "causal_conv1d_fn",
            _CONV,
            lambda f, *t: f(*t, activation="silu"),
            _SEQUENCES,
            (24, 4),
            (24,),
        ),
        twins(
            "causal_conv1d_update",
            _CONV,
            lambda f, x, state, w: (f(x, state, w), state),
            (2, 24),
            (2, 24, 4),
            (24, 4),
        ),
        twins(
            "selective_scan_fn",
            _SCAN,
            lambda f, u, delta, B, C, D, z: f(u, delta, _rates(u), B, C, D, z, None, True, True),
            *(_SEQUENCES, _SEQUENCES, selection, selection, (24,), _SEQUENCES),
        ),
        twins(
            "selective_state_update",
            _SCAN,
            lambda f, h, x, dt, B, C: (f(h, x, dt, _rates(x), B, C, dt_softplus=True), h),
            *((2, 24, 16), (2, 24), (2, 24), (2, 16), (2, 16)),
        ),
        twins(
            "scaled_masked_softmax",
            "fused_softmax",
            lambda f, x: f(x, _like(x, np.linspace(-2, 2, 264)), 0.5),
            _ROWS,
        ),
        twins("scaled_causal_softmax", "fused_softmax", lambda f, x: f(x, 0.5), (2, 37, 41)),
        twins(
            "rotary_embedding",
            "fused_rope",
            lambda f, q, k: f((q, k), _like(q, _angles(q))),
            _HEADS,
            _HEADS,
        ),
        twins(
            "rotary_embedding_cached",
            "fused_rope",
            lambda f, t: f(t, *(_like(t, g(_angles(t))) for g in (np.cos, np.sin))),
            _HEADS,
        ),
    ]
    shapes: list[tuple[int, ...]] = [(2, 48, 50), (24, 1, 4), (36, 24), (24, 4), (12, 24)]
    mixers = _twins("mamba_inner_fn", _mixer)
    cases.append(Case("mamba_inner_fn", [_CONV, _SCAN], *mixers, shapes, uses_paddles_kernels=True))
    return [*cases, *_norm_cases(), *_backward_cases()]


def _norm_cases() -> list[Case]:
    def case(module: str, name: str, reference: Function, weights: int) -> Case:
        def y_of(*tensors: Tensor) -> Tensor:
            return _ours(module, name, 1e-5)(*tensors)[0]

        shapes = [_ROWS, *[_ROWS[-1:]] * weights]
        return Case(f"{module}.{name}", [module], y_of, partial(reference, epsilon=1e-5), shapes)

    return [
        case("fast_ln", "fast_ln", pk.layer_norm_ref, 2),
        case("fast_ln", "fast_rms_norm", pk.rms_norm_ref, 1),
        case("fused_ln", "fused_ln", pk.layer_norm_ref, 2),
        case("fused_ln", "fused_rms_norm", pk.rms_norm_ref, 1),
    ]


def _backward_cases() -> list[Case]:
    module = "paddle_bwd_ops"
    attention = partial(_gradients, lambda *qkv: _attention(*qkv)[0])
    linear = {
        "matmul_bwd": (
            lambda x, y, _, dout: _ours(module, "matmul_bwd")(x, y, dout, False, False),
            lambda x, y, _, dout: _gradients(paddle.matmul, x, y, dout),
        ),
        "add_bwd": (_ours(module, "add_bwd", -1), lambda x, y, bias, dout: (dout, dout.sum(0))),
    }
    return [
        Case(name, [module], *functions, [(5, 8), (8, 6), (6,), (5, 6)], False, True)
        for name, functions in linear.items()
    ] + [
        Case(name, [module], partial(_attention_backward, name), attention, [_HEADS] * 4, False)
        for name in ("flash_attn_bwd", "flashmask_attn_bwd", "flash_attn_with_sparse_mask_bwd")
    ]
