"""The norms' fusions and variants."""

import numpy as np
import paddle
import pytest

from paddle_kernels import layer_norm, rms_norm, rms_norm_ref
from tests import cases
from tests.support import (
    DTYPES,
    Input,
    assert_close,
    assert_equal,
    check,
    dtype_name,
    gradients,
    on_cpu,
    peak_bytes,
    random_like,
    tensors,
    to_numpy,
)
from tests.test_norm import NORMS, functions

SHAPES = pytest.mark.parametrize(
    "shape", [(3, 50, 64), (700, 520), (5, 5120), (9, 111), (3, 20480)], ids=str
)


def check_residual(centered, inputs, rng):
    """The norm is of the rounded sum, so the reference is given a residual that makes that."""
    function, reference = functions(centered)
    total = function(**tensors(inputs))[1]
    exact = inputs["x"].values + inputs["residual"].values
    assert np.array_equal(to_numpy(total), Input(exact.astype("float32"), dtype_name(total)).values)
    with on_cpu():
        rounding = paddle.to_tensor(to_numpy(total) - exact)

    def of_rounded_sum(residual, **others):
        return reference(residual=residual + rounding, **others)

    return check(function, of_rounded_sum, inputs, rng)


@NORMS
@SHAPES
@pytest.mark.parametrize("dtype", DTYPES)
def test_residual(device, rng, centered, shape, dtype):
    inputs = cases.norm(rng, shape, dtype, centered=centered) | cases.fusions(
        rng, shape, residual=dtype
    )
    assert [dtype_name(t) for t in check_residual(centered, inputs, rng)] == [dtype, dtype]


@NORMS
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "fp32", ["x", "weight", "residual", "sum", "weight residual", "x residual"]
)
@pytest.mark.parametrize("shape", [(300, 264), (3, 9216)], ids=str)
def test_residual_with_some_in_fp32(device, rng, centered, half, fp32, shape):
    x, weight, residual = (
        "float32" if name in fp32 else half for name in ("x", "weight", "residual")
    )
    inputs = cases.norm(rng, shape, x, weight, centered) | cases.fusions(
        rng, shape, residual=residual
    )
    y, total = check_residual(centered, inputs | {"residual_in_fp32": fp32 == "sum"}, rng)
    assert (dtype_name(y), dtype_name(total)) == (weight, half if fp32 == "weight" else "float32")


@NORMS
@SHAPES
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", ["before", "after"])
def test_gate(device, rng, centered, shape, dtype, gate):
    inputs = cases.norm(rng, shape, dtype, centered=centered)
    check(*functions(centered), inputs | cases.fusions(rng, shape, dtype, gate=gate), rng)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("gate", ["before", "after"])
def test_gate_with_fp32_weights(device, rng, dtype, gate):
    inputs = cases.norm(rng, (300, 264), dtype, "float32")
    check(*functions(True), inputs | cases.fusions(rng, (300, 264), dtype, gate=gate), rng)


@NORMS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("gate", [None, "before"])
@pytest.mark.parametrize(
    "shape, size",
    [((2, 150, 1536), 512), ((70, 63), 9), ((3, 8192), 16), ((5, 96), 96), ((2, 32768), 16384)],
    ids=str,
)
def test_groups(device, rng, centered, dtype, gate, shape, size):
    inputs = cases.norm(rng, shape, dtype, centered=centered) | {"group_size": size}
    check(*functions(centered), inputs | cases.fusions(rng, shape, dtype, gate=gate), rng)


@pytest.mark.parametrize("gate", [None, "before", "after"])
@pytest.mark.parametrize("shape", [(900, 19), (900, 1), (3, 64)], ids=str)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_layer_norm_of_single_columns_ignores_x(device, rng, gate, shape, layout):
    inputs = cases.norm(rng, shape) | cases.fusions(rng, shape, "float32", gate=gate)
    inputs["x"].layout = layout
    arguments = tensors(inputs | {"group_size": 1})
    y = layer_norm(**arguments)
    assert_equal(y, layer_norm(**arguments | {"x": paddle.zeros(shape)}))
    y.backward(paddle.to_tensor(rng.standard_normal(shape, np.float32)))
    for name in ("x", "weight", *["gate"] * (gate == "before")):
        assert not to_numpy(arguments[name].grad).any(), name


@NORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [264, 77])
@pytest.mark.parametrize(
    "change",
    [{"weight_offset": 1.0}, {"weight": None}, {"bias": None}, {"weight": None, "bias": None}],
    ids=str,
)
def test_offset_and_absent_weights(device, rng, centered, dtype, width, change):
    inputs = cases.norm(rng, (300, width), dtype) | change
    (y,) = check(
        *functions(centered), {k: v for k, v in inputs.items() if centered or k != "bias"}, rng
    )
    assert dtype_name(y) == dtype


def test_offset_is_added_before_rounding(device):
    x, weight = (
        Input(np.tile([1.5, -0.5, 0.5, 1.12], (1, 4)), "bfloat16"),
        np.full(16, 3 * 2.0**-10),
    )
    weight = Input(weight, "bfloat16")  # 1 + weight would round to 1.
    normalized = to_numpy(rms_norm(x.tensor()))
    expected = Input(normalized * (1 + weight.values), "bfloat16").values
    assert not np.array_equal(expected, normalized)
    assert np.array_equal(
        to_numpy(rms_norm(x.tensor(), weight.tensor(), weight_offset=1)), expected
    )


VIEWS = {
    "heads of a QKV": ((2, 90, 18, 64), lambda t: t[:, :, 6:12]),
    "Q of each head": ((2, 90, 6, 192), lambda t: t[..., 64:128]),
    "odd heads": ((2, 90, 7, 33), lambda t: t[:, :, 1:6]),
    "many odd lines": ((2, 1009, 33), lambda t: t[:, 1:998]),
    "last tokens": ((5, 9, 4, 64), lambda t: t[:, 6:]),
    "heads first": ((2, 9, 4, 64), lambda t: t.transpose([0, 2, 1, 3])),
}


@NORMS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", VIEWS)
def test_strided_rows(device, rng, centered, dtype, name):
    shape, cut = VIEWS[name]
    whole = Input(rng.standard_normal(shape), dtype, frozen=True)
    view, dense = (
        cut(whole.tensor()),
        Input(cut(whole.values) if name != "heads first" else whole.values.swapaxes(1, 2), dtype),
    )
    view.stop_gradient, strides = False, view.strides
    function, reference = functions(centered)
    inputs = cases.norm(rng, view.shape, dtype, centered=centered) | {"x": dense}
    arguments = tensors(inputs) | {"x": view}
    y = function(**arguments)
    assert_close(y, check(function, reference, inputs, rng)[0])
    dy, on_dense = random_like(y, rng).tensor(), tensors(inputs)
    expected = gradients([function(**on_dense)], on_dense, [dy])
    for key, gradient in gradients([y], arguments, [dy]).items():
        assert_close(gradient, expected[key], key)
    assert view.strides == strides


def test_strided_rows_are_not_copied(gpu, rng):
    heads = Input(rng.standard_normal((2, 512, 24, 128)), frozen=True).tensor()[:, :, :8]
    with peak_bytes() as peak:
        y = rms_norm(heads)
    assert peak.value < 1.5 * 4 * np.prod(y.shape)


def test_x_and_the_residual_accumulate_apart(device, rng):
    arguments = tensors(cases.norm(rng, (4, 16)) | cases.fusions(rng, (4, 16), residual="float32"))
    dy, once = random_like(arguments["x"], rng).tensor(), None
    for _ in range(3):
        layer_norm(**arguments)[0].backward(dy)
        once = to_numpy(arguments["x"].grad) if once is None else once
    assert_close(arguments["x"].grad, 3 * once)
    assert_equal(arguments["residual"].grad, arguments["x"].grad)


def test_random_combinations(device, rng):
    for _ in range(40):
        size, groups, centered = (
            rng.choice([8, 20, 33, 256]),
            rng.integers(1, 4),
            rng.random() < 0.5,
        )
        shape = (*rng.integers(1, 6, rng.integers(0, 3)), size * groups)
        fused = {
            "residual": rng.choice([None, "float32"]),
            "gate": rng.choice([None, "before", "after"]),
        }
        inputs = cases.norm(rng, shape, centered=centered) | cases.fusions(rng, shape, **fused)
        for value in inputs.values():
            if isinstance(value, Input):
                value.layout = rng.choice(["first", "first", "first+offset", "first+gaps"])
        inputs |= {"group_size": int(size), "weight_offset": rng.choice([0, 2.0])}
        check(*functions(centered), inputs, rng)


def test_reference_against_numpy(cpu, rng):
    x, residual, gate = rng.standard_normal((3, 5, 2, 4))
    weight = rng.standard_normal(8)
    gated = (x + residual) * gate / (1 + np.exp(-gate))
    expected = (gated / np.sqrt((gated**2).mean(2, keepdims=True) + 1e-6)).reshape(5, 8) * (
        weight + 1
    )
    given = {
        k: paddle.to_tensor(v.reshape(5, 8))
        for k, v in {"x": x, "residual": residual, "gate": gate}.items()
    }
    y, total = rms_norm_ref(
        **given,
        weight=paddle.to_tensor(weight),
        norm_before_gate=False,
        group_size=4,
        weight_offset=1,
    )
    np.testing.assert_allclose(y.numpy(), expected, rtol=1e-12)
    np.testing.assert_allclose(total.numpy(), (x + residual).reshape(5, 8), rtol=1e-12)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"group_size": 3}, "layer_norm: group_size must divide the last axis of 8, got 3"),
        ({"group_size": 0}, "group_size must divide the last axis of 8, got 0"),
        ({"residual": Input(np.ones((1, 8)))}, r"residual must have shape \[2, 8\], got \[1, 8\]"),
        ({"gate": Input(np.ones((2, 8)), "int32")}, "gate must be float32, float16 or bfloat16"),
        ({"weight": None, "bias": Input(np.ones(7))}, r"bias must have shape \[8\], got \[7\]"),
        ({"weight_offset": 1, "epsilon": -1}, "epsilon must not be negative, got -1"),
        ({"x": None}, "x must be a tensor, got None"),
    ],
)
def test_bad_arguments(device, rng, change, message):
    with pytest.raises(ValueError, match=message):
        layer_norm(**tensors(cases.norm(rng, (2, 8)) | change))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"group_size": 2.0}, "rms_norm: group_size must be an integer, got float"),
        ({"weight_offset": "1"}, "weight_offset must be a number, got str"),
        ({"gate": np.ones((2, 8))}, "gate must be a tensor, got ndarray"),
    ],
)
def test_wrong_types(cpu, rng, frozen, change, message):
    with pytest.raises(TypeError, match=message):
        rms_norm(Input(rng.standard_normal((2, 8)), frozen=frozen).tensor(), **change)
