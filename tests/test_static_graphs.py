import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import fast_ln
import fused_ln
import paddle_bwd_ops
import paddle_kernels as pk
from tests.support import Input, assert_close, assert_equal


class Norms(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        uniform = paddle.nn.initializer.Uniform(0.5, 1.5)
        self.scale = self.create_parameter([1024], default_initializer=uniform)
        self.bias = self.create_parameter([1024], default_initializer=uniform)

    def forward(self, x):
        x = fast_ln.fast_ln(x, self.scale, self.bias, 1e-5)[0]
        x = fast_ln.fast_rms_norm(x, self.scale, 1e-5)[0]
        x = pk.layer_norm(x, self.scale, self.bias, 1e-5)
        return pk.rms_norm(x, self.scale, 1e-5)


def static(function, *shapes, dtypes=None, frozen=False):
    specs = [
        InputSpec(s, d, stop_gradient=frozen)
        for s, d in zip(shapes, dtypes or ["float32"] * len(shapes), strict=True)
    ]
    return paddle.jit.to_static(function, input_spec=specs, full_graph=True)


def test_training_with_dynamic_shapes(cpu, rng):
    eager, graph = Norms(), Norms()
    graph.set_state_dict(eager.state_dict())
    graph = static(graph, [None, None, 1024])
    for shape in [(2, 3, 1024), (1, 5, 1024)]:
        x, dy, results = Input(rng.standard_normal(shape)), Input(rng.standard_normal(shape)), []
        for model in (eager, graph):
            model.clear_gradients()
            leaf = x.tensor()
            y = model(leaf)
            y.backward(dy.tensor())
            results.append([y, leaf.grad, model.scale.grad, model.bias.grad])
        for pair in zip(*results, strict=True):
            assert_close(*pair)


def test_training_with_frozen_weights(cpu, rng):
    x, results = Input(rng.standard_normal((2, 3, 1024))), []
    model = Norms()
    model.scale.stop_gradient = True
    for is_static in (False, True):
        leaf = x.tensor()
        (static(model, [None, None, 1024]) if is_static else model)(leaf).backward(x.tensor())
        results.append(leaf.grad)
    assert_close(*results)
    assert model.scale.grad is None


def test_saved_model_loads_in_another_process(cpu, rng, tmp_path):
    model, x = Norms(), rng.standard_normal((2, 3, 1024)).astype("float32")
    np.savez(tmp_path / "data", x=x, y=model(paddle.to_tensor(x)).numpy())
    paddle.jit.save(static(model, [None, None, 1024]), str(tmp_path / "model"))
    program = """
import fast_ln, fused_ln, numpy, paddle
paddle.set_device("cpu")
data = numpy.load("data.npz")
assert numpy.array_equal(paddle.jit.load("./model")(paddle.to_tensor(data["x"])).numpy(), data["y"])
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


class Fused(paddle.nn.Layer):
    def __init__(self, norm, fused):
        super().__init__()
        self.norm, self.adds, self.gates = norm, "residual" in fused, "gate" in fused

    def forward(self, x, other):
        result = self.norm(x, other if self.adds else None, other * 2 if self.gates else None)
        return result[0] + result[1] if self.adds else result + other


@pytest.mark.parametrize(
    "layer, fused",
    [
        (lambda: pk.RMSNorm(16), ["residual"]),
        (lambda: pk.RMSNorm(16, group_size=4, norm_before_gate=False), ["gate"]),
        (lambda: pk.RMSNorm(16, weight_offset=1.0), []),
        (lambda: pk.LayerNorm(16, weight_attr=False), ["residual", "gate"]),
        (lambda: pk.LayerNorm(16, bias_attr=False), []),
    ],
)
def test_norm_options(cpu, rng, layer, fused):
    norm = layer()
    for parameter in norm.parameters():
        parameter.set_value(rng.standard_normal(16).astype("float32"))

    values, results = [Input(rng.standard_normal((2, 3, 16))) for _ in range(3)], []
    for model in (
        Fused(norm, fused),
        static(Fused(norm, fused), [None, None, 16], [None, None, 16]),
    ):
        x, other, dy = (value.tensor() for value in values)
        y = model(x, other)
        y.backward(dy)
        results.append([y, x.grad, other.grad])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_inferred_shapes_and_dtypes(cpu):
    def both(x, scale):
        return *fused_ln.fused_ln(x, scale, scale, 1e-5), *fused_ln.fused_rms_norm(x, scale, 1e-5)

    graph = static(both, [None, 3, 8], [8], dtypes=["float32", "float16"])
    outputs = graph.concrete_program.outputs
    assert [list(output.shape) for output in outputs] == [
        [-1, 3, 8],
        [-1],
        [-1],
        [-1, 3, 8],
        [-1, 3],
    ]
    halves = ["16" in str(output.dtype) for output in outputs]
    assert halves == [True, False, False, True, False]


class Scores(paddle.nn.Layer):
    def forward(self, x, bias, angles):
        ids = paddle.zeros([1, paddle.shape(x)[1]], "int64") + 2
        q, k = pk.rotary_embedding((x, x[:, :, :1] * 2), angles, layout="bshd")
        q = pk.rotary_embedding_cached(
            q, angles.cos(), angles.sin(), layout="bshd", interleaved=True, position_ids=ids
        )
        _, k = pk.rotary_embedding((angles.mean() + x.detach(), k), angles, layout="bshd")
        scores = q * k
        return (
            pk.scaled_causal_softmax(scores, 0.5)
            + pk.scaled_masked_softmax(scores, angles[0, :1] + bias.detach(), 2)
            + pk.scaled_masked_softmax(scores, bias > 0.5)
            + pk.scaled_masked_softmax(scores, bias, 0.3)
        )


def test_softmax_and_rope(cpu, rng, tmp_path):
    specs = [InputSpec([None, None, 3, 8]), InputSpec([8]), InputSpec([9, 4], stop_gradient=True)]
    graph = paddle.jit.to_static(Scores(), input_spec=specs, full_graph=True)
    for shape in [(2, 5, 3, 8), (1, 9, 3, 8)]:
        values, results = [Input(rng.standard_normal(s)) for s in (shape, 8, (9, 4), shape)], []
        values[2].frozen = True
        for model in (Scores(), graph):
            x, bias, angles, dy = (value.tensor() for value in values)
            y = model(x, bias, angles)
            y.backward(dy)
            results.append([y, x.grad, bias.grad])
        for pair in zip(*results, strict=True):
            assert_close(*pair)
    paddle.jit.save(graph, str(tmp_path / "model"))
    with paddle.no_grad():
        assert_close(paddle.jit.load(str(tmp_path / "model"))(x, bias, angles), y)


def linear_backward(x, weight, bias, dout):
    dproduct, dbias = paddle_bwd_ops.add_bwd(x, weight, bias, dout, -1)
    return *paddle_bwd_ops.matmul_bwd(x, weight, dproduct, False, False), dbias


def attention_backward(q, k, lse):
    seed, starts = paddle.zeros([2], "int64"), paddle.full([2, 1, 5], 4, "int32")
    return (
        *paddle_bwd_ops.flash_attn_bwd(q, k, k, q, lse, seed, None, q, 0.0, True),
        *paddle_bwd_ops.flashmask_attn_bwd(
            q, k, k, starts.unsqueeze(3), q, lse, seed, q, 0.0, True
        ),
        *paddle_bwd_ops.flash_attn_with_sparse_mask_bwd(
            q, k, k, starts, q, lse, seed, q, 0.0, True, 0
        ),
    )


@pytest.mark.parametrize(
    "function, shapes",
    [
        (linear_backward, [(2, 3, 4), (4, 5), (5,), (2, 3, 5)]),
        (attention_backward, [(2, 5, 2, 8), (2, 5, 1, 8), (2, 2, 5)]),
    ],
)
def test_backward_operators(cpu, rng, function, shapes):
    inputs = [Input(rng.standard_normal(shape), frozen=True).tensor() for shape in shapes]
    specs = ([None, *shape[1:]] if len(shape) > 2 else shape for shape in shapes)
    graph = static(function, *specs, frozen=True)
    graph.eval()  # Paddle 2.6 would otherwise look for these operators' own gradients.
    for pair in zip(graph(*inputs), function(*inputs), strict=True):
        assert_equal(*pair)
