"""Each rank holds a part of the vocabulary, and compares its results with the whole reference's."""

import itertools

import numpy as np
import paddle
from paddle import distributed

import paddle_kernels as pk
from tests.support import Input, assert_close, to_numpy


def compare(group, own, options, rng):
    x, weight, bias = (Input(rng.standard_normal(shape)) for shape in ((2, 20, 6), (6, 31), 31))
    labels = Input(np.where(rng.random((2, 20)) < 0.3, -100, rng.integers(0, 31, (2, 20))), "int64")
    dloss = Input(rng.standard_normal((2, 20) if options["reduction"] == "none" else ()))

    exact = [given.exact() for given in (x, weight, bias)]
    logits = exact[0] @ exact[1] + exact[2]
    loss = pk.cross_entropy_ref(logits, labels.tensor(), **options)
    dx, *parts, dlogits = map(to_numpy, paddle.grad([loss], [*exact, logits], [dloss.exact()]))

    leaves = [x.tensor(), *(Input(given.values[..., own]).tensor() for given in (weight, bias))]
    options = options | {"group": group}
    ours = pk.linear_cross_entropy(
        *leaves[:2], labels.tensor(), bias=leaves[2], chunk_bytes=500, **options
    )
    assert_close(ours, loss)
    expected = [dx, *(part[..., own] for part in parts)]
    for pair in zip(paddle.grad([ours], leaves, [dloss.tensor()]), expected, strict=True):
        assert_close(*pair)

    leaf = Input(to_numpy(logits)[..., own]).tensor()
    ours = pk.cross_entropy(leaf, labels.tensor(), **options)
    assert_close(ours, loss)
    assert_close(paddle.grad([ours], [leaf], [dloss.tensor()])[0], dlogits[..., own])


if __name__ == "__main__":
    paddle.set_device("cpu")
    group, rng = distributed.init_parallel_env(), np.random.default_rng(0)
    extras = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
    for reduction, others in itertools.product(("mean", "sum", "none"), ({}, extras)):
        compare(
            group, (slice(19), slice(19, 31))[group.rank], others | {"reduction": reduction}, rng
        )
    assert group.nranks == 2
    distributed.barrier()
