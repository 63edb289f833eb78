import numpy as np
import paddle
import pytest

import paddle_bwd_ops as ops
from tests.support import DTYPES, Input, assert_close, on_cpu, paddle_can, to_numpy


def exact_gradients(function, inputs, dout):
    with on_cpu():
        leaves = [value.exact() for value in inputs]
        return paddle.grad([function(*leaves)], leaves, [dout.exact()])


def skip_without_gradient(device, dtype):
    x = Input(np.ones((2, 2)), dtype).tensor()
    if device == "gpu" and not paddle_can(lambda: paddle.grad([paddle.matmul(x, x) + x], [x], [x])):
        pytest.skip(f"this Paddle has no {dtype} gradients of its own")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "x, y, transposes",
    [
        ((3, 5, 4), (4, 6), (False, False)),
        ((4, 5), (6, 4), (True, True)),
        ((2, 1, 5, 4), (3, 6, 4), (False, True)),
        ((4,), (2, 4, 6), (False, False)),
        ((5, 4), (4,), (False, False)),
    ],
    ids=str,
)
def test_matmul(device, rng, dtype, x, y, transposes):
    skip_without_gradient(device, dtype)
    inputs = [Input(rng.standard_normal(shape), dtype) for shape in (x, y)]
    with on_cpu():
        shape = paddle.matmul(*(value.exact() for value in inputs), *transposes).shape
    dout = Input(rng.standard_normal(shape), dtype)
    actual = ops.matmul_bwd(*(value.tensor() for value in [*inputs, dout]), *transposes)

    def product(x, y):  # Paddle's own gradient needs batched operands to have one rank.
        return paddle.matmul(x, y.unsqueeze(0) if 2 < y.ndim < x.ndim else y, *transposes)

    expected = exact_gradients(product, inputs, dout)
    for gradient, reference in zip(actual, expected, strict=True):
        assert gradient.dtype == getattr(paddle, dtype)
        assert_close(gradient, reference)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "bias, axis, summed", [((6,), -1, (0, 1)), ((5,), 1, (0, 2)), ((3, 5, 6), -1, ())], ids=str
)
def test_add(device, rng, dtype, bias, axis, summed):
    skip_without_gradient(device, dtype)
    inputs = [Input(rng.standard_normal(s), dtype) for s in [(3, 5, 4), (4, 6), bias, (3, 5, 6)]]
    dproduct, dbias = ops.add_bwd(*(value.tensor() for value in inputs), axis)
    assert_close(dproduct, inputs[3].values)
    assert_close(dbias, inputs[3].values.sum(summed))


def test_linear_with_no_rows(device):
    x, weight, bias, dout = (Input(np.ones(s)).tensor() for s in [(0, 4), (4, 6), (6,), (0, 6)])
    dx, dweight = ops.matmul_bwd(x, weight, dout, False, False)
    dproduct, dbias = ops.add_bwd(x, weight, bias, dout, -1)
    assert (dx.shape, dproduct.shape) == ([0, 4], [0, 6])
    assert_close(dweight, np.zeros((4, 6)))
    assert_close(dbias, np.zeros(6))


def test_linear_bad_arguments(device):
    x, weight, dout = (Input(np.ones(shape)).tensor() for shape in [(2, 4), (4, 6), (2, 5)])
    with pytest.raises(ValueError, match=r"out_grad must have shape \[2, 6\], got \[2, 5\]"):
        ops.matmul_bwd(x, weight, dout, False, False)
    with pytest.raises(ValueError, match="x and y must be multipliable"):
        ops.matmul_bwd(x, weight, dout, True, False)
    with pytest.raises(ValueError, match="bias must broadcast with x @ weight"):
        ops.add_bwd(x, weight, dout, dout, -1)


class Attention:
    """Random attention under a mask: the forward's results, and the gradients in float64."""

    def __init__(self, rng, dtype, queries=13, keys=13, key_heads=2):
        self.dtype, self.rng = dtype, rng
        self.q, self.dout = (
            Input(rng.standard_normal((2, queries, 4, 16)), dtype) for _ in range(2)
        )
        self.k, self.v = (
            Input(rng.standard_normal((2, keys, key_heads, 16)), dtype) for _ in range(2)
        )
        self.i, self.j = np.arange(queries)[:, None], np.arange(keys)

    def check(self, call, masked, additive=0.0, padded_lse=False):
        """`call` gets q, k and v, then out, lse and seed_offset, then out_grad."""
        masked = np.broadcast_to(masked, (2, 4, len(self.i), len(self.j)))
        blind, statistics = masked.all(3), {}

        def forward(q, k, v):
            sharing = paddle.arange(4) // (4 // k.shape[2])
            k, v = (t.index_select(sharing, axis=2).transpose([0, 2, 1, 3]) for t in (k, v))
            scores = paddle.matmul(q.transpose([0, 2, 1, 3]), k, transpose_y=True) / 4
            weights = scores.exp() * paddle.to_tensor(~masked * np.exp(additive))
            totals = weights.sum(3) + paddle.to_tensor(blind.astype("float64"))
            out = paddle.matmul(weights / totals.unsqueeze(3), v).transpose([0, 2, 1, 3])
            statistics.update(
                out=to_numpy(out), lse=np.where(blind, np.inf, to_numpy(totals.log()))
            )
            return out

        expected = exact_gradients(forward, [self.q, self.k, self.v], self.dout)
        padding = [(0, 0), (0, 0), (0, -len(self.i) % 128 * padded_lse)]
        lse = Input(np.pad(statistics["lse"], padding, constant_values=np.nan))
        seed = paddle.to_tensor(np.zeros(2, "int64"), place="cpu")
        saved = [Input(statistics["out"], self.dtype).tensor(), lse.tensor(), seed]
        actual = call(
            [value.tensor() for value in (self.q, self.k, self.v)], saved, self.dout.tensor()
        )
        for name, gradient, reference in zip("qkv", actual, expected, strict=True):
            assert gradient.dtype == getattr(paddle, self.dtype)
            # The rounding of `out` reaches every score of its row, on top of the result's own.
            assert_close(
                gradient, reference, name, {"float16": 2**-8, "bfloat16": 2**-5}.get(self.dtype)
            )
        return actual


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys, key_heads", [(13, 13, 4), (6, 20, 2), (20, 6, 1)])
def test_attention(cpu, rng, dtype, causal, queries, keys, key_heads):
    case = Attention(rng, dtype, queries, keys, key_heads)
    _, dk, dv = case.check(
        lambda qkv, saved, dout: ops.flash_attn_bwd(*qkv, *saved, None, dout, 0.0, causal),
        causal & (case.i < case.j),
        padded_lse=key_heads == 2,
    )
    if causal:
        assert not to_numpy(dk)[:, queries:].any() and not to_numpy(dv)[:, queries:].any()


@pytest.mark.parametrize("shape", [(2, 4, 13, 13), (1, 1, 13, 13), (2, 1, 1, 1, 13)], ids=str)
def test_attention_with_an_additive_mask(cpu, rng, shape):
    mask = Input(np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape)))
    mask.values[0, 0, 0] = -np.inf
    values = mask.values.reshape(-1, *shape[-3:])
    Attention(rng, "float32").check(
        lambda qkv, saved, dout: ops.flash_attn_bwd(*qkv, *saved, mask.tensor(), dout, 0.0, False),
        np.isinf(values),
        values,
    )


def test_attention_to_one_key(cpu, rng):
    q, k, v, dout = (Input(rng.standard_normal((1, n, 1, 16))) for n in (5, 1, 1, 5))
    out = Input(np.broadcast_to(v.values, q.values.shape))
    lse = Input((q.values * k.values).sum(3).swapaxes(1, 2) / 4)
    given = [value.tensor() for value in (q, k, v, out, lse)]
    dq, dk, dv = ops.flash_attn_bwd(
        *given, paddle.zeros([2], "int64"), None, dout.tensor(), 0, False
    )
    assert not to_numpy(dq).any() and not to_numpy(dk).any()
    assert_close(dv, dout.values.sum(1, keepdims=True))


@pytest.mark.parametrize("causal, columns", [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize("heads, index_dtype", [(1, "int32"), (4, "int64")])
def test_flashmask(cpu, rng, causal, columns, heads, index_dtype):
    case = Attention(rng, "float32")
    bounds = Input(rng.integers(0, 14, (2, heads, 13, columns)), index_dtype)
    i, s = case.i, np.moveaxis(bounds.values[:, :, None], -1, 0)
    masked = {
        (True, 1): lambda: (i < case.j) | (i >= s[0]),
        (True, 2): lambda: (i < case.j) | ((s[0] <= i) & (i < s[1])),
        (False, 2): lambda: (i >= s[0]) | (i < s[1]),
        (False, 4): lambda: ((s[0] <= i) & (i < s[1])) | ((s[2] <= i) & (i < s[3])),
    }[causal, columns]()
    case.check(
        lambda qkv, saved, dout: ops.flashmask_attn_bwd(
            *qkv, bounds.tensor(), *saved, dout, 0, causal
        ),
        masked,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_start_rows(cpu, rng, causal):
    case, starts = Attention(rng, "float16"), Input(rng.integers(3, 13, (2, 4, 13)), "int32")
    case.check(
        lambda qkv, saved, dout: ops.flash_attn_with_sparse_mask_bwd(
            *qkv, starts.tensor(), *saved, dout, 0.0, causal, 3
        ),
        (case.i >= starts.values[:, :, None]) | (causal & (case.i < case.j)),
    )


def test_attention_bad_arguments(cpu, rng):
    case, bounds = Attention(rng, "float32"), Input(np.zeros((2, 1, 13, 4)), "int32").tensor()
    with pytest.raises(ValueError, match="dropout must be 0 on the CPU"):
        case.check(
            lambda qkv, saved, dout: ops.flash_attn_bwd(*qkv, *saved, None, dout, 0.1, True), False
        )
    with pytest.raises(ValueError, match="must have 1 or 2 columns when causal, got 4"):
        case.check(
            lambda qkv, saved, dout: ops.flashmask_attn_bwd(*qkv, bounds, *saved, dout, 0, True),
            False,
        )


def test_attention_on_the_gpu_uses_paddles_gradient(gpu, rng):
    case = Attention(rng, "float16", 128, 128, 4)
    q = case.q.tensor()
    if not paddle_can(
        lambda: paddle._C_ops.flash_attn(q, q, q, None, None, 0.0, True, False, False, "")
    ):
        pytest.skip("this Paddle has no flash attention")
    case.check(
        lambda qkv, saved, dout: ops.flash_attn_bwd(*qkv, *saved, None, dout, 0.0, True),
        case.i < case.j,
    )


def test_flashmask_on_the_gpu_uses_paddles_gradient_or_raises(gpu, rng):
    case, starts = Attention(rng, "float16", 128, 128, 4), Input(np.full((2, 1, 128), 128), "int32")

    def call(qkv, saved, dout):
        return ops.flash_attn_with_sparse_mask_bwd(
            *qkv, starts.tensor(), *saved, dout, 0.0, True, 0
        )

    if hasattr(paddle._C_ops, "flashmask_attention"):
        case.check(call, case.i < case.j)
    else:
        with pytest.raises(ValueError, match="needs Paddle's flashmask_attention_grad"):
            case.check(call, case.i < case.j)
