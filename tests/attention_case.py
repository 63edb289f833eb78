"""Random attention under a mask: the forward's results, and the gradients in float64."""

import numpy as np
import paddle

from tests.support import Input, assert_close, on_cpu, to_numpy

# On the GPU every term of a sum has a rounded weight, on top of the result's own rounding.
TOLERANCE = {"float16": 2**-9, "bfloat16": 2**-6}


def no_seed():
    return paddle.to_tensor(np.zeros(2, "int64"), place="cpu")


class Attention:
    def __init__(self, rng, dtype, queries=13, keys=13, key_heads=2, size=16, batch=2, heads=4):
        self.dtype = dtype
        self.q, self.dout = (
            Input(rng.standard_normal((batch, queries, heads, size)), dtype) for _ in range(2)
        )
        self.k, self.v = (
            Input(rng.standard_normal((batch, keys, key_heads, size)), dtype) for _ in range(2)
        )
        self.i, self.j = np.arange(queries)[:, None], np.arange(keys)

    def solve(self, masked, additive=0.0):
        """Sets `out`, `lse` and the `expected` gradients."""
        batch, queries, heads, size = self.q.values.shape
        masked = np.broadcast_to(masked, (batch, heads, queries, len(self.j)))
        blind = masked.all(3)
        with on_cpu():
            leaves = q, k, v = [value.exact() for value in (self.q, self.k, self.v)]
            sharing = paddle.arange(heads) // (heads // k.shape[2])
            k, v = (t.index_select(sharing, axis=2).transpose([0, 2, 1, 3]) for t in (k, v))
            scores = paddle.matmul(q.transpose([0, 2, 1, 3]), k, transpose_y=True)
            scores = scores * paddle.to_tensor(np.float64(size) ** -0.5)
            weights = scores.exp() * paddle.to_tensor(~masked * np.exp(additive))
            totals = weights.sum(3) + paddle.to_tensor(blind.astype("float64"))
            out = paddle.matmul(weights / totals.unsqueeze(3), v).transpose([0, 2, 1, 3])
            self.lse = Input(np.where(blind, np.inf, to_numpy(totals.log())))
            self.out = Input(to_numpy(out), self.dtype)
            # `out` is used as given, and its rounding acts as a gradient of lse would.
            drift = (self.dout.values * (to_numpy(out) - self.out.values)).sum(3).swapaxes(1, 2)
            cotangents = [self.dout.exact(), Input(drift, "float64").exact()]
            self.expected = list(
                map(to_numpy, paddle.grad([out, totals.log()], leaves, cotangents))
            )
        self.blind, self.unseen = blind.swapaxes(1, 2), masked.all((1, 2))
        return self

    def arguments(self, padded_lse=False):
        """q, k and v, then out, lse and seed_offset, then out_grad."""
        # A padded one has its rows end to end, and the slack after the last.
        *leading, queries = self.lse.values.shape
        lse = Input(np.full((*leading, queries + -queries % 128 * padded_lse), np.nan))
        lse.values.flat[: self.lse.values.size] = self.lse.values.flat
        qkv = [value.tensor() for value in (self.q, self.k, self.v)]
        return qkv, [self.out.tensor(), lse.tensor(), no_seed()], self.dout.tensor()

    def check(self, gradients):
        zeros = (self.blind, self.unseen, self.unseen)
        for name, gradient, expected, zero in zip(
            "qkv", gradients, self.expected, zeros, strict=True
        ):
            assert gradient.dtype == getattr(paddle, self.dtype)
            assert not to_numpy(gradient)[zero].any(), name
            if self.dtype == "float32":
                assert_close(gradient, expected, name)
                continue
            # A mask makes some rows far larger than others, and their errors with them.
            rows = np.sqrt(np.mean(expected**2, axis=3, keepdims=True))
            scale = np.maximum(rows, np.sqrt(np.mean(expected[~zero] ** 2)))
            error = np.abs(to_numpy(gradient) - expected) / (np.abs(expected) + scale)
            assert error.max() <= TOLERANCE[self.dtype], name
