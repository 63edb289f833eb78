"""Writes this folder's fixtures with the installed release: python make.py FOLDER

A fixture stands for what users have stored, so one that is committed is never written again. Each
graph has its inputs, outputs and gradients beside it.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle.static import InputSpec

import fast_ln
import fused_ln
import paddle_bwd_ops as bwd
import paddle_kernels as pk

ROWS, WIDTH, STEPS, SELECTION, HEADS = (2, 3, 8), (8,), (2, 4, 6), (2, 3, 6), (2, 5, 2, 8)


def ids():
    return paddle.assign(np.array([[0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 3, 3]], "int32"))


def conv(x, weight, bias, states):
    whole = pk.causal_conv1d_fn(x, weight, bias, None, states, True, activation="silu")
    return *whole, pk.causal_conv1d_fn(x, weight, seq_idx=ids())


def scan(u, delta, A, B, C, D, z, bias, state):
    given = (u, delta, -A.exp(), B, C)
    return (
        *pk.selective_scan_fn(*given, D, z, bias, True, True, initial_state=state),
        pk.selective_scan_fn(*given, None, z, None, True, seq_idx=ids(), reverse=True),
        pk.selective_scan_fn(*given, None, None, bias, True),
    )


def table(function):
    return paddle.assign(function(np.arange(36).reshape(9, 4) / 7).astype("float32"))


def rotations(t):
    options = {"layout": "bshd", "interleaved": True, "position_ids": ids()[:, :5]}
    cached = pk.rotary_embedding_cached(t, table(np.cos), table(np.sin), **options)
    return pk.rotary_embedding(t, table(np.sqrt)), cached


def attention(function, *bounds):
    def backward(q, k, v, out, lse, dout):
        saved = (out, lse + 3, paddle.zeros([2], "int64"))
        if not bounds:
            return function(q, k, v, *saved, None, dout, 0.0, True)
        rows, hint = paddle.full(bounds, 4, "int32"), [0] * (len(bounds) == 3)
        return function(q, k, v, rows, *saved, dout, 0.0, True, *hint)

    return backward, [HEADS, HEADS, HEADS, HEADS, (2, 2, 5), HEADS]


def flash_attention(q, k, v, bias):
    options = {"causal": True, "window": (3, 0), "key_lengths": ids()[:, 5] + 2, "return_lse": True}
    rows = paddle.full([2, 1, 5, 1], 6, "int32")
    capped = pk.flash_attention(q, k, v, mask=bias, scale=0.4, softcap=2.0)
    masked = pk.flash_attention(q, k, v, mask=bias > -1, startend_row_indices=rows - 2, causal=True)
    return capped, masked, *pk.flash_attention(q[:, :2], k, v, **options)


def packed_attention(q, k, v):
    starts = paddle.assign(np.array([0, 2, 7], "int32"))
    return pk.flash_attention_varlen(q, k, v, starts, starts, causal=True, return_lse=True)


def losses(logits):
    options = {"ignore_index": 2, "label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
    return [
        pk.cross_entropy(logits, ids(), reduction=r, **options) for r in ("mean", "sum", "none")
    ]


def quantized_weight(bits, group_size):
    """From arrays alone, so that a graph can hold it."""
    rng, groups = np.random.default_rng(bits), (2 if group_size else 1, 19)
    words = rng.integers(-(2**31), 2**31, (2, bits // 4, 128), dtype="int32")
    arrays = [words, rng.random(groups, "float32") / 2**bits / 4]
    if group_size:
        arrays += [
            rng.integers(16, size=groups, dtype="int32"),
            rng.permutation(40).astype("int32"),
        ]
    tensors = [paddle.assign(array) for array in arrays]
    tensors[2:3] = [zeros.astype("uint8") for zeros in tensors[2:3]]
    return pk.QuantizedWeight((40, 19), bits, group_size, *tensors)


def quantized_products(x, bias):
    return (
        pk.weight_only_linear(x, quantized_weight(4, 32), bias, "gelu"),
        pk.weight_only_linear(x, quantized_weight(8, None)),
    )


def routes(logits, bias):
    options = {"scoring": "sigmoid", "normalize": True, "groups": 4, "top_groups": 2}
    both = pk.moe_route(logits, 2), pk.moe_route(logits, 3, bias=bias, **options)
    return [shares * (experts + 1).astype("float32") for experts, shares in both]


def grouped_products(x, weights, bias):
    ends = paddle.assign(np.array([2, 2, 6], "int32"))
    return pk.grouped_matmul(x, weights, ends, bias, "gelu"), pk.grouped_matmul(x, weights, ends)


def mixtures(x, shares, gate, up, down):
    routed = x, ids() - 1, shares / 8
    halves = paddle.concat([up, gate], -1)
    return pk.moe_mlp(*routed, gate, up, down), pk.moe_mlp(*routed, halves, None, down, "relu")


def fp8_products(x, weight, bias):
    return pk.fp8.linear(x, weight, bias), pk.fp8.linear(x, weight, recipe="blockwise")


def chunk_scans(x, dt, A, B, C, D, z, bias, state):
    given, options = (x, dt, -A.exp(), B, C, 4), {"dt_softplus": True, "return_final_states": True}
    return (
        *pk.mamba_chunk_scan_combined(*given, D, z, bias, state, ids()[:, :5], **options),
        pk.mamba_chunk_scan_combined(*given, bias, dt_limit=(0.1, 0.5)),
    )


def under_the_former_name(*arguments):
    with mock.patch.object(bwd._native.flash_attn_bwd, "name", "flash_attn_bwd"):
        return bwd.flash_attn_bwd(*arguments)


# The registered operator: a function that uses it, and the shapes of that function's inputs.
DIFFERENTIABLE = {
    "fast_ln": (lambda *t: fast_ln.fast_ln(*t, 1e-3)[:1], [ROWS, WIDTH, WIDTH]),
    "fast_rms_norm": (lambda *t: fast_ln.fast_rms_norm(*t, 1e-3)[:1], [ROWS, WIDTH]),
    "fused_ln": (lambda *t: fused_ln.fused_ln(*t, 1e-3)[:1], [ROWS, WIDTH, WIDTH]),
    "fused_rms_norm": (lambda *t: fused_ln.fused_rms_norm(*t, 1e-3)[:1], [ROWS, WIDTH]),
    "paddle_kernels_causal_conv1d": (conv, [STEPS, (4, 3), (4,), (2, 4, 2)]),
    "paddle_kernels_selective_scan": (
        scan,
        [STEPS, STEPS, (4, 3), SELECTION, SELECTION, (4,), STEPS, (4,), (2, 4, 3)],
    ),
    "paddle_kernels_softmax": (
        lambda x: (pk.scaled_masked_softmax(x, x > 1, 0.7), pk.scaled_causal_softmax(x, 0.3)),
        [ROWS],
    ),
    "paddle_kernels_flash_attention": (
        flash_attention,
        [HEADS, (2, 5, 1, 8), (2, 5, 1, 4), (5, 5)],
    ),
    "paddle_kernels_flash_attention_varlen": (packed_attention, [(7, 2, 8)] * 3),
    "paddle_kernels_gated": (
        lambda *t: (pk.swiglu(*t), pk.geglu(*t), pk.geglu(*t, True)),
        [ROWS] * 2,
    ),
    "paddle_kernels_gated_halves": (lambda x: (pk.swiglu(x), pk.geglu(x)), [ROWS]),
    "paddle_kernels_cross_entropy": (losses, [(2, 6, 4)]),
    "paddle_kernels_weight_only_linear": (quantized_products, [(2, 3, 40), (19,)]),
    "paddle_kernels_moe_route": (routes, [ROWS, WIDTH]),
    "paddle_kernels_grouped_matmul": (grouped_products, [(7, 8), (3, 8, 5), (3, 5)]),
    "paddle_kernels_moe_mlp": (mixtures, [(2, 8), (2, 6), (3, 8, 4), (3, 8, 4), (3, 4, 8)]),
    "paddle_kernels_fp8_linear": (fp8_products, [ROWS, (8, 5), (5,)]),
    "paddle_kernels_mamba_chunk_scan": (
        chunk_scans,
        [HEADS, HEADS[:3], (2,), *[(2, 5, 1, 3)] * 2, (2, 8), HEADS, (2,), (2, 2, 8, 3)],
    ),
    "paddle_kernels_rope": (lambda t: rotations(t), [HEADS]),
    "paddle_kernels_rope_qk": (
        lambda *pair: [y for both in rotations(pair) for y in both],
        [HEADS, (2, 5, 1, 8)],
    ),
}
OTHERS = {
    "fused_rms_norm_grad_func": (
        lambda *t: fused_ln.fused_rms_norm_grad_func(*t, 1e-3),
        [ROWS, WIDTH, ROWS[:2], ROWS],
    ),
    "matmul_bwd": (lambda *t: bwd.matmul_bwd(*t, False, True), [ROWS, (5, 8), (2, 3, 5)]),
    "add_bwd": (lambda *t: bwd.add_bwd(*t, -1), [ROWS, (8, 5), (5,), (2, 3, 5)]),
    "paddle_kernels_flash_attn_bwd": attention(bwd.flash_attn_bwd),
    "flash_attn_bwd": attention(under_the_former_name),
    "flashmask_attn_bwd": attention(bwd.flashmask_attn_bwd, 2, 1, 5, 1),
    "flash_attn_with_sparse_mask_bwd": attention(bwd.flash_attn_with_sparse_mask_bwd, 2, 1, 5),
}
LAYERS = {
    "RMSNorm": lambda: pk.RMSNorm(8, weight_offset=1.0),
    "LayerNorm": lambda: pk.LayerNorm([3, 8]),
    "LayerNorm-without-bias": lambda: pk.LayerNorm(8, bias_attr=False),
    "QuantizedLinear-4": lambda: pk.QuantizedLinear(quantized_weight(4, 32), paddle.zeros([19])),
    "QuantizedLinear-8": lambda: pk.QuantizedLinear(quantized_weight(8, None)),
    "Mamba2": lambda: pk.Mamba2(8, 3, headdim=4, ngroups=2),
    "fp8-Linear": lambda: pk.fp8.Linear(8, 5, recipe="delayed", history_length=4),
    "fp8-LayerNormLinear": lambda: pk.fp8.LayerNormLinear(8, 5, recipe="blockwise"),
    "fp8-LayerNormMLP": lambda: pk.fp8.LayerNormMLP(
        8, 6, activation="swiglu", recipe="delayed", history_length=4
    ),
}


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs)


class Graph(paddle.nn.Layer):
    """With `differentiates`, the graph holds the gradient operator too, and gives its results."""

    def __init__(self, function, differentiates):
        super().__init__()
        self.function, self.differentiates = function, differentiates

    def forward(self, inputs):
        return self.trace(inputs)

    @paddle.jit.not_to_static
    def trace(self, inputs):
        outputs = list(self.function(*inputs))
        if self.differentiates:
            outputs += paddle.static.gradients([loss_of(outputs)], inputs)
        return outputs


def save_graph(path, function, shapes, differentiates, rng):
    values = [rng.standard_normal(shape, "float32") for shape in shapes]
    inputs = [paddle.to_tensor(value, stop_gradient=not differentiates) for value in values]
    results = list(function(*inputs))
    if differentiates:
        results += paddle.grad([loss_of(results)], inputs)
    arrays = {f"input{i}": value for i, value in enumerate(values)}
    np.savez(path, **arrays, **{f"result{i}": r.numpy() for i, r in enumerate(results)})
    specs = [InputSpec(s, "float32", f"input{i}", not differentiates) for i, s in enumerate(shapes)]
    model = Graph(function, differentiates)
    model.eval()
    paddle.jit.save(paddle.jit.to_static(model, input_spec=[specs], full_graph=True), str(path))


def save_layer(path, layer, rng):
    for parameter in layer.parameters():
        parameter.set_value(rng.standard_normal(parameter.shape, "float32"))
    x = rng.standard_normal((3, 40) if isinstance(layer, pk.QuantizedLinear) else ROWS, "float32")
    if "fp8" in path.name:  # Gives it a history, of larger inputs than this one.
        layer(paddle.to_tensor(3 * x)).sum().backward()
    paddle.save(layer.state_dict(), f"{path}.pdparams")
    np.savez(path, x=x, y=layer(paddle.to_tensor(x)).numpy())


@mock.patch("traceback.extract_stack", list)  # Or Paddle 2.6 stores this machine's paths.
def main(root):
    paddle.set_device("cpu")
    folder, rng = Path(root, f"paddle-{paddle.__version__[:3]}"), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, (function, shapes) in (DIFFERENTIABLE | OTHERS).items():
        if not (folder / f"{name}.npz").exists():
            save_graph(folder / name, function, shapes, name in DIFFERENTIABLE, rng)
    for name, make in LAYERS.items():
        if not (folder / f"{name}.npz").exists():
            save_layer(folder / name, make(), rng)


if __name__ == "__main__":
    main(sys.argv[1])
