import numpy as np
import paddle
import pytest

from paddle_kernels import mamba_inner_fn, mamba_inner_ref
from tests import cases
from tests.cuda_graph import check_replay
from tests.support import LAYOUTS, TOLERANCE, Input, check, tensors

SHAPE = (2, 24, 45)


def check_mamba(inputs, rng, tolerance=None):
    return check(mamba_inner_fn, mamba_inner_ref, inputs, rng, tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("paddle_linear", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, (1, 64, 128), (3, 8, 1)], ids=str)
def test_projected(device, rng, layout, paddle_linear, shape):
    check_mamba(cases.mamba(rng, shape, layout=layout, paddle_linear=paddle_linear), rng)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(device, rng, layout, dtype):
    # Up to a dozen roundings lie between an input and its gradient, where TOLERANCE allows two.
    (out,) = check_mamba(cases.mamba(rng, SHAPE, dtype, layout), rng, 6 * TOLERANCE[dtype])
    assert out.dtype == getattr(paddle, dtype)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp(gpu, rng, level):
    inputs = cases.mamba(rng, SHAPE)
    for name in ("xz", "x_proj_weight", "delta_proj_weight", "out_proj_weight", "out_proj_bias"):
        inputs[name].values = Input(inputs[name].values, "float16").values
    with_amp = paddle.amp.auto_cast(level=level, dtype="float16")(mamba_inner_fn)
    (out,) = check(with_amp, mamba_inner_ref, inputs, rng, 6 * TOLERANCE["float16"])
    assert out.dtype == paddle.float16


@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("constants", ["", "B", "C", "BC"])
def test_given_B_and_C_and_projection_biases(device, rng, is_complex, constants):
    inputs = cases.mamba(rng, SHAPE, is_complex=is_complex)
    for name in "BC":
        if name in constants:
            inputs[name] = cases.numbers(rng, inputs["A"].values.shape, is_complex)
        else:
            inputs[f"{name}_proj_bias"] = cases.numbers(rng, 16 if is_complex else 8)
    check_mamba(inputs, rng)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rms_weights(device, rng, layout):
    sizes = {"b_rms_weight": 8, "c_rms_weight": 8, "dt_rms_weight": SHAPE[1]}
    weights = {name: Input(rng.uniform(0.5, 1.5, size)) for name, size in sizes.items()}
    check_mamba(cases.mamba(rng, SHAPE, layout=layout) | weights | {"b_c_dt_rms_eps": 1e-3}, rng)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_sequences(device, rng, layout):
    ids = cases.sequence_ids(rng, SHAPE[0], SHAPE[2])
    check_mamba(cases.mamba(rng, SHAPE, layout=layout) | {"seq_idx": ids}, rng)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("with_options", [False, True])
def test_cuda_graph(gpu, rng, layout, dtype, with_options):
    shape = (2, 64, 2000)

    def make_inputs():
        inputs = cases.mamba(rng, shape, dtype, layout)
        if with_options:
            sizes = {"B_proj_bias": 8, "b_rms_weight": 8, "dt_rms_weight": shape[1]}
            inputs |= {name: Input(rng.uniform(0.5, 1.5, size)) for name, size in sizes.items()}
            inputs["C"] = cases.numbers(rng, inputs["A"].values.shape)
            inputs["seq_idx"] = cases.sequence_ids(rng, shape[0], shape[2])
        return inputs

    check_replay(mamba_inner_fn, make_inputs, rng)


def test_keeps_no_large_tensor_but_xz(device, rng):
    arguments, saved = tensors(cases.mamba(rng, (2, 64, 96))), []
    with paddle.autograd.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        mamba_inner_fn(**arguments)
    assert [np.prod(shape) for shape in saved if np.prod(shape) >= 2 * 64 * 96] == [2 * 128 * 96]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_makes_no_layout_copy(device, rng, layout, monkeypatch):
    """Paddle copies an operand that is not contiguous, so none of the large ones may be."""
    shape, large = (2, 64, 96), []

    def watching(function):
        def watched(*arguments):
            operands = [a for a in arguments if isinstance(a, paddle.Tensor)]
            large.extend(a.is_contiguous() for a in operands if np.prod(a.shape) >= np.prod(shape))
            return function(*arguments)

        return watched

    monkeypatch.setattr(paddle, "matmul", watching(paddle.matmul))
    for method in ("__add__", "flatten"):
        monkeypatch.setattr(paddle.Tensor, method, watching(getattr(paddle.Tensor, method)))
    arguments = tensors(cases.mamba(rng, shape, layout=layout))
    seen = []
    arguments["xz"].register_hook(lambda gradient: seen.append(gradient.strides))
    mamba_inner_fn(**arguments).sum().backward()
    assert len(large) >= 8 and all(large)
    assert seen == [arguments["xz"].strides]


@pytest.mark.parametrize(
    "name, shape, message",
    [
        ("xz", (2, 47, 45), r"xz must be \(batch, 48, length\), got shape \[2, 47, 45\]"),
        ("x_proj_weight", (21, 24), "x_proj_weight must be a matrix with 24 inputs"),
        ("x_proj_weight", (24, 20), "x_proj_weight must be a matrix with at least 21 outputs"),
    ],
)
def test_bad_arguments(cpu, rng, name, shape, message):
    with pytest.raises(ValueError, match=message):
        mamba_inner_fn(**tensors(cases.mamba(rng, SHAPE) | {name: Input(np.ones(shape))}))
