"""flash_attention's dropout. With the identity for v, the output shows which weights were kept."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_kernels as pk
from tests.comparison import compare
from tests.operators import BY_NAME
from tests.support import Input, assert_equal, tensors, to_numpy

BATCH, QUERIES, KEYS, HEADS = 2, 150, 136, 4


def kept(dtype, rate, seed=None):
    """(batch, heads, queries, keys)"""
    q = Input(np.zeros((BATCH, QUERIES, HEADS, 8)), dtype).tensor()
    k = Input(np.zeros((BATCH, KEYS, 1, 8)), dtype).tensor()
    v = Input(np.broadcast_to(np.eye(KEYS)[:, None], (BATCH, KEYS, 1, KEYS)), dtype).tensor()
    if seed is not None:
        paddle.seed(seed)
    return to_numpy(pk.flash_attention(q, k, v, dropout=rate)).swapaxes(1, 2) > 0


def qkv(rng, dtype, size=64):
    shapes = {"q": (QUERIES, HEADS), "k": (KEYS, 2), "v": (KEYS, 2)}
    return {n: Input(rng.standard_normal((BATCH, *s, size)), dtype) for n, s in shapes.items()}


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_choices_have_the_rate_and_are_independent(kernel, precise, rate):
    first, second = kept(precise, rate, seed=1), kept(precise, rate)
    assert np.array_equal(first, kept(precise, rate, seed=1))
    ours, next_call = (
        (choices - (1 - rate)) / np.sqrt(rate * (1 - rate)) for choices in (first, second)
    )
    neighbours = [np.roll(ours, 1, axis) for axis in (1, 2, 3)] + [np.roll(ours, (1, 1), (2, 3))]
    for other in (1, next_call, ours[::-1], *neighbours):
        assert abs((ours * other).mean()) < 6 / np.sqrt(ours.size)
    for axis in (2, 3):  # No query or key is favoured.
        assert 0.8 < (ours.mean(axis) ** 2).mean() * ours.shape[axis] < 1.2


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_both_passes_make_the_same_choices(kernel, precise, rng, size, softcap):
    factors = kept(precise, 0.3, seed=2) / 0.7
    options = {"causal": True, "softcap": softcap}

    def ours(q, k, v):
        paddle.seed(2)
        return pk.flash_attention(q, k, v, dropout=0.3, **options)

    def exact(q, k, v):
        identity = paddle.to_tensor(np.tile(np.eye(KEYS)[:, None], (BATCH, 1, 2, 1)))
        weights = pk.flash_attention_ref(q, k, identity, **options).transpose([0, 2, 1, 3])
        values = v.index_select(paddle.arange(HEADS) // 2, 2).transpose([0, 2, 1, 3])
        return ((weights * paddle.to_tensor(factors)) @ values).transpose([0, 2, 1, 3])

    case = replace(BY_NAME["flash_attention"], function=ours, reference=exact)
    compare(case, qkv(rng, precise, size), rng)


def test_packed_passes_make_the_same_choices(kernel, precise, rng):
    """The output is linear in v, so the weights that it shows also give v's gradient."""
    starts = Input(np.array([0, 30, 136]), "int32").tensor()
    q, k = (Input(rng.standard_normal((KEYS, 1, 16)), precise).tensor() for _ in range(2))
    identity = Input(np.eye(KEYS)[:, None], precise)
    v = identity.tensor()
    weights = pk.flash_attention_varlen(q, k, v, starts, starts, dropout=0.5)
    (dv,) = paddle.grad([weights], [v], [identity.tensor()])
    chosen = to_numpy(weights)[:, 0] > 0
    assert 0.45 < chosen[30:, 30:].mean() < 0.55
    assert np.array_equal(to_numpy(dv)[:, 0].T > 0, chosen)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_makes_the_same_choices(kernel, precise, rng, reentrant, deterministic):
    if kernel == "cpu" and paddle.__version__ < "3":
        pytest.skip("Paddle 2.6 cannot restore the CPU's generator")
    inputs, runs = qkv(rng, precise), []

    def block(q, k, v):
        return pk.flash_attention(q, k, v, dropout=0.4)

    for function in (block, lambda *given: recompute(block, *given, use_reentrant=reentrant)):
        given = tensors(inputs).values()
        paddle.seed(3)
        out = function(*given)
        out.backward(inputs["q"].tensor())
        runs.append([out, *(leaf.grad for leaf in given)])
    for pair in zip(*runs, strict=True):
        assert_equal(*pair)


def test_graph_draws_anew_and_its_backward_agrees(cpu, rng):
    @paddle.jit.to_static(full_graph=True)
    def graph(q, v):
        return pk.flash_attention(q, q, v, dropout=0.5)

    identity, choices = Input(np.eye(24).reshape(1, 24, 1, 24)), []
    for _ in range(2):
        v = identity.tensor()
        weights = graph(Input(rng.standard_normal((1, 24, 1, 8)) / 4).tensor(), v)
        weights.backward(identity.tensor())
        choices.append(to_numpy(weights)[0, :, 0] > 0)
        assert np.array_equal(to_numpy(v.grad)[0, :, 0].T > 0, choices[-1])
    assert 0.4 < (choices[0] == choices[1]).mean() < 0.6
