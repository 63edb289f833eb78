"""Each differentiable function with its reference and arguments, for tests of them all."""

from itertools import combinations

import paddle
import pytest

import paddle_kernels as pk
from tests import cases
from tests.support import Input, as_list, random_like, tensors, trainable


def conv_case(rng, shape, layout):
    return cases.conv(rng, shape, layout=layout) | cases.conv_states(rng, shape, 4)


def scan_case(rng, shape, layout):
    initial = cases.numbers(rng, (*shape[:2], 16))
    return cases.scan(rng, shape, layout=layout) | {
        "initial_state": initial,
        "return_last_state": True,
    }


def fused_norm_case(rng, shape, _):
    return cases.norm(rng, shape) | cases.fusions(rng, shape, residual="float32", gate="before")


def softmax_case(rng, shape, layout):
    x = Input(rng.standard_normal(shape), layout=layout)
    return {"x": x, "mask": Input(rng.standard_normal(shape[2]), frozen=True), "scale": 0.7}


def rope_case(rng, shape, _):
    q, k = (Input(rng.standard_normal((*shape, 8))) for _ in range(2))
    return {"x": q, "k": k, "freqs": Input(rng.uniform(-9, 9, (shape[0], 4)), frozen=True)}


def causal_softmax_case(rng, shape, layout):
    return {"x": Input(rng.standard_normal(shape), layout=layout), "scale": 0.7}


def cached_rope_case(rng, shape, _):
    cos, sin = (Input(rng.uniform(-1, 1, (shape[0], 8)), frozen=True) for _ in range(2))
    return {"x": Input(rng.standard_normal((*shape, 8))), "cos": cos, "sin": sin}


def rotate_one(function):
    return lambda x, cos, sin: function(x, cos, sin, interleaved=True)


def rotate_pair(function):
    return lambda x, k, freqs: function((x, k), freqs)


# name: (function, reference, arguments for a shape and layout, optional tensors)
OPERATORS = {
    "rms_norm": (
        pk.rms_norm,
        pk.rms_norm_ref,
        lambda r, s, _: cases.norm(r, s, centered=False),
        [],
    ),
    "layer_norm": (pk.layer_norm, pk.layer_norm_ref, lambda r, s, _: cases.norm(r, s), []),
    "fused_norm": (
        pk.layer_norm,
        pk.layer_norm_ref,
        fused_norm_case,
        ["weight", "bias", "residual", "gate"],
    ),
    "conv": (pk.causal_conv1d_fn, pk.causal_conv1d_ref, conv_case, ["bias", "initial_states"]),
    "scan": (
        *(pk.selective_scan_fn, pk.selective_scan_ref, scan_case),
        ["D", "z", "delta_bias", "initial_state"],
    ),
    "mamba": (
        *(pk.mamba_inner_fn, pk.mamba_inner_ref, lambda r, s, x: cases.mamba(r, s, layout=x)),
        ["conv1d_bias", "out_proj_bias", "D", "delta_bias"],
    ),
    "softmax": (pk.scaled_masked_softmax, pk.scaled_masked_softmax_ref, softmax_case, []),
    "rope": (rotate_pair(pk.rotary_embedding), rotate_pair(pk.rotary_embedding_ref), rope_case, []),
    "causal_softmax": (
        pk.scaled_causal_softmax,
        pk.scaled_causal_softmax_ref,
        causal_softmax_case,
        [],
    ),
    "cached_rope": (
        rotate_one(pk.rotary_embedding_cached),
        rotate_one(pk.rotary_embedding_cached_ref),
        cached_rope_case,
        [],
    ),
}
KERNELS = [name for name in OPERATORS if name != "mamba"]
EACH_OPERATOR = pytest.mark.parametrize("name", OPERATORS)


def subsets(items):
    return [set(chosen) for size in range(len(items) + 1) for chosen in combinations(items, size)]


def results_of(function, arguments, cotangents):
    outputs = as_list(function(**arguments))
    paddle.autograd.backward(outputs, cotangents)
    return {f"output {i}": output for i, output in enumerate(outputs)} | {
        name: leaf.grad for name, leaf in trainable(arguments).items()
    }


def prepare(name, rng, shape=(2, 8, 40), layout="last"):
    function, _, make, _ = OPERATORS[name]
    inputs = make(rng, shape, layout)
    outputs = as_list(function(**tensors(inputs)))
    return function, inputs, [random_like(output, rng).tensor() for output in outputs]
