"""A quantised weight's stored form, and the layouts of Paddle, GPTQ and AWQ."""

import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

import paddle_kernels as pk
from paddle_kernels.reference.weight_only import exact_weight
from tests.support import assert_close


def words_of(fields, bits, less=0):
    """Packs the last axis, and subtracts from each whole word."""
    split = fields.reshape(*fields.shape[:-1], -1, 32 // bits).astype(np.int64)
    words = (split << np.arange(0, 32, bits)).sum(-1) - less
    return (words % 2**32).astype(np.uint32).view(np.int32)


def gptq_checkpoint(rng, bits=4, group_size=32, version=1, act_order=True, zero=None):
    inputs, outputs, size = 136, 40, group_size or 136
    groups = rng.permutation(np.arange(inputs) // size) if act_order else np.arange(inputs) // size
    codes = rng.integers(2**bits, size=(inputs, outputs))
    zeros = rng.integers(2**bits, size=(groups.max() + 1, outputs))
    zeros[0, :4] = 0, 2**bits - 1, 0, 0
    zeros = zeros if zero is None else np.full_like(zeros, zero)
    scales = rng.random(zeros.shape).astype(np.float16)
    ones = sum(1 << shift for shift in range(0, 32, bits)) * (version == 1)
    tensors = {"qweight": words_of(codes.T, bits).T.copy(), "qzeros": words_of(zeros, bits, ones)}
    tensors |= {"scales": scales, "g_idx": groups.astype(np.int32)}
    settings = {"bits": bits, "group_size": group_size}
    settings["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return tensors | settings, (codes - zeros[groups]) * scales[groups].astype(float)


def assert_holds(weight, expected, rng):
    assert np.array_equal(exact_weight(weight), expected)
    assert_close(weight.dequantize(), expected)
    x = rng.standard_normal((3, len(expected))).astype(np.float16)
    assert_close(pk.weight_only_linear(paddle.to_tensor(x), weight), x.astype(float) @ expected)
    stored = pk.QuantizedWeight.from_state_dict(weight.state_dict())
    assert np.array_equal(exact_weight(stored), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, None])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("act_order", [False, True])
def test_gptq(device, rng, bits, group_size, version, act_order):
    checkpoint, expected = gptq_checkpoint(rng, bits, group_size, version, act_order)
    weight = pk.QuantizedWeight.from_gptq(**checkpoint)
    assert (weight.order is not None) == bool(act_order and group_size)
    assert_holds(weight, expected, rng)


@pytest.mark.parametrize("version, wrong", [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_with_the_wrong_label(cpu, rng, version, wrong):
    checkpoint, expected = gptq_checkpoint(rng, version=version, zero=8)
    weight = pk.QuantizedWeight.from_gptq(**checkpoint)
    assert weight.zeros is None
    assert_holds(weight, expected, rng)
    with pytest.raises(ValueError, match=f"so checkpoint_format is not '{wrong}'"):
        pk.QuantizedWeight.from_gptq(**checkpoint | {"checkpoint_format": wrong})


@pytest.mark.parametrize("name", ["qzeros", "scales", "g_idx"])
def test_truncated_gptq(cpu, rng, name):
    checkpoint = gptq_checkpoint(rng)[0]
    with pytest.raises(ValueError, match=f"from_gptq: {name} must have shape"):
        pk.QuantizedWeight.from_gptq(**checkpoint | {name: checkpoint[name][1:]})


def test_gptq_with_uneven_groups(cpu, rng):
    checkpoint = gptq_checkpoint(rng)[0]
    with pytest.raises(ValueError, match="g_idx must put 32 inputs in each group"):
        pk.QuantizedWeight.from_gptq(**checkpoint | {"g_idx": checkpoint["g_idx"] // 2})


def test_awq(device, rng):
    def interleaved(fields):
        return words_of(fields.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    codes, zeros = (rng.integers(16, size=(rows, 24)) for rows in (192, 3))
    scales = rng.random((3, 24)).astype(np.float16)
    tensors = map(paddle.to_tensor, (interleaved(codes), interleaved(zeros), scales))
    expected = (codes - zeros.repeat(64, 0)) * scales.repeat(64, 0).astype(float)
    assert_holds(pk.QuantizedWeight.from_awq(*tensors, group_size=64), expected, rng)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("arch", [70, 80])
@pytest.mark.parametrize("group_size", [None] if paddle.__version__ < "3" else [None, 64, 128])
def test_paddles_own_quantiser(cpu, rng, bits, arch, group_size):
    """The weights are whole steps, so its rounding changes none."""
    most, size = 2 ** (bits - 1) - 1, group_size or 256
    steps = rng.integers(-most, most + 1, (256, 64))
    steps[::size] = most
    values = steps * 2.0 ** rng.integers(-8, 0, (256 // size, 64)).repeat(size, 0)
    options = {"group_size": group_size} if group_size else {}
    given = paddle.to_tensor(values.astype(np.float16))
    stored = weight_quantize(given, f"weight_only_int{bits}", arch, **options)
    weight = pk.QuantizedWeight.from_paddle(*stored, bits, arch=arch)
    assert weight.group_size == group_size
    assert_holds(weight, values, rng)


def with_first(array, value):
    array.flat[0] = value
    return array


@pytest.mark.parametrize(
    "name, damage, message",
    [
        *(
            (n, lambda a: None, "is missing")
            for n in ("format", "codes", "scales", "zeros", "order")
        ),
        *((n, lambda a: a[:-1], "must have shape") for n in ("codes", "scales", "zeros", "order")),
        ("format", lambda a: a[:-1], "is damaged"),
        ("format", lambda a: with_first(a, 2), "has version 2"),
        ("format", lambda a: a * [1, 3, 1, 1, 1, 1, 1], "bits must be 4 or 8"),
        ("codes", lambda a: a.astype("float32"), "must be int32"),
        ("zeros", lambda a: with_first(a, 16), "must fit in 4 bits"),
        ("order", lambda a: with_first(a, a[1]), "must name each input once"),
    ],
)
def test_a_damaged_state_names_its_field(cpu, rng, name, damage, message):
    weight = pk.QuantizedWeight.from_gptq(**gptq_checkpoint(rng)[0])
    state = {key: tensor.numpy() for key, tensor in weight.state_dict().items()}
    state[name] = damage(state[name])
    layer = pk.QuantizedLinear(weight)
    for load in (pk.QuantizedWeight.from_state_dict, layer.set_state_dict):
        with pytest.raises(ValueError, match=f"{name}:? {message}"):
            load(state)
    assert np.array_equal(exact_weight(layer.quantized_weight), exact_weight(weight))
