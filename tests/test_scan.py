import resource
from itertools import pairwise

import numpy as np
import paddle
import pytest
import selective_scan_cuda_pd as low_level

from paddle_kernels import (
    selective_scan_fn,
    selective_scan_ref,
    selective_state_update,
    selective_state_update_ref,
)
from tests import cases
from tests.support import (
    DTYPES,
    EACH_LAYOUT,
    Input,
    assert_close,
    assert_equal,
    check,
    check_in_place,
    gradients,
    random_like,
    tensors,
    to_numpy,
)

EACH_DIRECTION = pytest.mark.parametrize("reverse", [False, True], ids=["onward", "reverse"])
EACH_NUMBER = pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])


def check_scan(inputs, rng):
    return check(selective_scan_fn, selective_scan_ref, inputs, rng)


def with_states(inputs, rng):
    shape = (len(inputs["u"].values), *inputs["A"].values.shape)
    initial = cases.numbers(rng, shape, inputs["A"].dtype == "complex64")
    return inputs | {"initial_state": initial, "return_last_state": True}


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(2, 64, 64), (3, 40, 197), (1, 7, 33), (2, 1, 8), (2, 48, 1), (1, 32, 1000)], ids=str
)
def test_any_shape(device, rng, layout, dtype, shape):
    inputs = cases.scan(rng, shape, dtype, layout) | {"return_last_state": True}
    out, last = check_scan(inputs, rng)
    assert (out.dtype, last.dtype) == (getattr(paddle, dtype), paddle.float32)
    if min(shape[1:]) > 1:
        assert out.strides[1 if layout == "last" else 2] == 1


@EACH_NUMBER
@pytest.mark.parametrize("states", [1, 8, 17, 64, 256, 512])
def test_any_number_of_states(device, rng, is_complex, states):
    inputs = cases.scan(rng, (2, 9, 70), states=states, is_complex=is_complex)
    check_scan(with_states(inputs, rng), rng)


@EACH_LAYOUT
@pytest.mark.parametrize("channels, groups", [(64, 1), (160, 4), (6, 6), (66, 2)])
def test_groups(device, rng, layout, channels, groups):
    check_scan(cases.scan(rng, (2, channels, 40), "bfloat16", layout, groups=groups), rng)


@EACH_NUMBER
@pytest.mark.parametrize("constants", ["", "B", "C", "BC"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_constant_B_and_C(device, rng, is_complex, constants, dtype):
    inputs = cases.scan(rng, (2, 36, 75), dtype, states=20, groups=2, is_complex=is_complex)
    check_scan(inputs | {name: cases.numbers(rng, (36, 20), is_complex) for name in constants}, rng)


@pytest.mark.parametrize("layout", ["first", "last", "first+offset", "last+gaps"])
@pytest.mark.parametrize("states, groups", [(16, 1), (5, 2)])
@pytest.mark.parametrize(
    "shape", [(2, 128, 27), (1, 64, 64), (1, 32, 100), (2, 16, 600), (1, 8192, 100)], ids=str
)
def test_prompts(gpu, rng, layout, states, groups, shape):
    """Each number of lanes for a channel, with one window and with several."""
    inputs = cases.scan(rng, shape, "float16", layout, states=states, groups=groups)
    check_scan(with_states(inputs, rng), rng)


def test_without_softplus(device, rng):
    inputs = cases.scan(rng, (2, 8, 50)) | {"delta_softplus": False}
    inputs["delta"] = Input(rng.uniform(0, 0.5, (2, 8, 50)))
    check_scan(inputs | {"delta_bias": Input(rng.uniform(0, 0.1, 8))}, rng)


@pytest.mark.parametrize("bias", [-16, 25], ids=["tiny", "linear"])
def test_softplus_at_its_extremes(device, rng, bias):
    inputs = cases.scan(rng, (1, 8, 40)) | {"delta_bias": Input(np.full(8, bias)), "D": None}
    check_scan(inputs | {"A": Input(-rng.uniform(0.01, 0.1, (8, 16)))}, rng)


@pytest.mark.parametrize("layout", ["first+offset", "last+offset", "first+gaps", "last+gaps"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_views(device, rng, layout, dtype):
    inputs = with_states(cases.scan(rng, (2, 64, 96), dtype, layout), rng)
    inputs["A"].layout = inputs["initial_state"].layout = layout
    inputs["D"].layout = inputs["delta_bias"].layout = "first+gaps"
    check_scan(inputs, rng)


@pytest.mark.parametrize("name", ["u", "delta", "z", "B"])
def test_mixed_layouts(device, rng, name):
    inputs = cases.scan(rng, (2, 64, 72), "float16")
    inputs[name].layout = "last"
    check_scan(inputs, rng)


def test_mixed_dtypes(device, rng):
    inputs = cases.scan(rng, (2, 16, 40), "bfloat16")
    for name, dtype in {
        "delta": "float32",
        "A": "bfloat16",
        "C": "float32",
        "D": "float16",
    }.items():
        inputs[name] = Input(inputs[name].values, dtype)
    (out,) = check_scan(inputs, rng)
    assert out.dtype == paddle.bfloat16


@pytest.mark.parametrize("shape", [(65536 + 1, 1, 2), (1, 65536 + 8, 3)], ids=str)
def test_many_batches_and_channels(device, rng, shape):
    check_scan(cases.scan(rng, shape, states=2), rng)


@EACH_LAYOUT
@EACH_DIRECTION
@EACH_NUMBER
@pytest.mark.parametrize("length, index_dtype", [(63, "int32"), (65, "int64"), (520, "int32")])
def test_packed_sequences(device, rng, layout, reverse, is_complex, length, index_dtype):
    inputs = with_states(cases.scan(rng, (2, 8, length), layout=layout, is_complex=is_complex), rng)
    ids = cases.sequence_ids(rng, 2, length, index_dtype)
    check_scan(inputs | {"seq_idx": ids, "reverse": reverse}, rng)


@EACH_LAYOUT
@EACH_DIRECTION
@pytest.mark.parametrize("packed", [False, True], ids=["whole", "packed"])
@pytest.mark.parametrize("dtype, length", [("bfloat16", 1000), ("float16", 197), ("float32", 1000)])
def test_features_on_model_like_calls(device, rng, layout, reverse, packed, dtype, length):
    """These take the GPU's fastest kernels, and are long enough to be cut into segments."""
    inputs = with_states(cases.scan(rng, (1, 64, length), dtype, layout), rng)
    ids = cases.sequence_ids(rng, 1, length) if packed else None
    check_scan(inputs | {"seq_idx": ids, "reverse": reverse}, rng)


@EACH_DIRECTION
def test_packed_equals_each_alone(device, rng, reverse):
    cuts = [0, 1, 32, 33, 700, 4099]
    ids = paddle.to_tensor(np.repeat([4, 0, 4, 1, 2], np.diff(cuts))[None].astype("int32"))
    arguments = tensors(cases.scan(rng, (1, 8, cuts[-1])) | {"reverse": reverse})
    packed = selective_scan_fn(**arguments, seq_idx=ids)
    alone = [selective_scan_fn(**steps_of(arguments, *cut)) for cut in pairwise(cuts)]
    alone, dout = paddle.concat(alone, 2), random_like(packed, rng).tensor()
    assert_close(packed, alone)
    expected = gradients([alone], arguments, [dout])
    for name, gradient in gradients([packed], arguments, [dout]).items():
        assert_close(gradient, expected[name], name)


@EACH_DIRECTION
@pytest.mark.parametrize("channels, states", [(64, 16), (8, 20)])
@pytest.mark.parametrize("name", ["u", "delta", "B", "dout"])
def test_infinity_stays_in_its_packed_sequence(device, rng, reverse, channels, states, name):
    """Long enough for the GPU to cut it into segments."""
    inputs = cases.scan(rng, (1, channels, 4099), states=states) | {"reverse": reverse}
    inputs["seq_idx"] = Input(np.repeat([0, 1, 2], [1501, 700, 1898])[None], "int32")
    dout, runs = Input(rng.standard_normal((1, channels, 4099)), frozen=True), []
    for _ in range(2):
        arguments = tensors(inputs)
        out = selective_scan_fn(**arguments)
        each = gradients([out], arguments, [dout.tensor()])
        results = [out, *(each[key] for key in ("u", "delta", "B", "C", "z"))]
        runs.append([np.delete(to_numpy(result), np.s_[1501:2201], 2) for result in results])
        (inputs | {"dout": dout})[name].values[..., [1501, 1800, 2200]] = np.inf
    assert not all(np.isfinite(to_numpy(result)).all() for result in results)
    for pair in zip(*runs, strict=True):
        assert np.array_equal(*pair)


def test_no_steps_leave_the_state(device, rng):
    arguments = tensors(with_states(cases.scan(rng, (2, 8, 0)), rng))
    assert_equal(selective_scan_fn(**arguments)[1], arguments["initial_state"])


def steps_of(arguments, start, end):
    return arguments | {
        name: arguments[name][..., start:end] for name in ("u", "delta", "B", "C", "z")
    }


@EACH_LAYOUT
@EACH_DIRECTION
def test_pieces_equal_the_whole_run(device, rng, layout, reverse):
    def in_pieces(**arguments):
        outputs, state = {}, arguments["initial_state"]
        for cut in sorted(pairwise([0, 1, 3, 35, 99, 150]), reverse=reverse):
            piece = steps_of(arguments, *cut) | {"initial_state": state}
            outputs[cut], state = selective_scan_fn(**piece)
        return paddle.concat([outputs[cut] for cut in sorted(outputs)], 2), state

    inputs = with_states(cases.scan(rng, (2, 16, 150), layout=layout), rng) | {"reverse": reverse}
    check(in_pieces, selective_scan_ref, inputs, rng)


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [197, 328])
def test_reverse(device, rng, layout, dtype, length):
    inputs = cases.scan(rng, (1, 40, length), dtype, layout, states=20)
    check_scan(with_states(inputs, rng) | {"reverse": True}, rng)


@pytest.fixture
def deep_stack():
    """Paddle frees the reference's graph by recursion, a few frames for each step."""
    usual, most = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (most, most))
    yield
    resource.setrlimit(resource.RLIMIT_STACK, (usual, most))


@pytest.mark.parametrize("length", [4096, pytest.param(65536, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("deep_stack")
@pytest.mark.parametrize("exponent", [-1e-4, -100], ids=["slow_decay", "strong_decay"])
def test_long_sequences(device, rng, length, exponent):
    inputs = cases.scan(rng, (1, 4, length), states=4)
    inputs["delta"] = Input(rng.normal(0, 0.05, (1, 4, length)))
    inputs["delta_bias"] = Input(np.full(4, np.log(np.expm1(0.1))))
    inputs["A"] = Input(10 * exponent * rng.uniform(1.1, 1.3, (4, 4)), frozen=exponent < -80)
    # A decay next to 1 is held to 1e-7, and slow decay compounds that over up to 1e4 steps.
    check(selective_scan_fn, selective_scan_ref, inputs, rng, 1e-3 if exponent > -1 else None)


@EACH_NUMBER
@pytest.mark.parametrize("gated, length", [(True, 50), (False, 50), (True, 2048 + 70)])
def test_low_level_contract(device, rng, is_complex, gated, length):
    inputs = cases.scan(rng, (2, 4, length), states=3, groups=2, is_complex=is_complex)
    inputs |= {} if gated else {"z": None, "D": None, "delta_bias": None, "delta": inputs["u"]}
    inputs["A"] = Input(inputs["A"].values / 10, inputs["A"].dtype)
    arguments = tensors(inputs)
    *given, softplus = arguments.values()
    out, x, *out_z = low_level.fwd(*given, softplus)
    expected, last = selective_scan_fn(**arguments, return_last_state=True)
    assert len(out_z) == gated
    assert_close(out_z[0] if gated else out, expected)
    assert_close(out, selective_scan_fn(**arguments | {"z": None}))

    assert x.shape == [2, 4, -(-length // 2048), 6] and x.dtype == arguments["A"].dtype
    chunks = to_numpy(x)
    assert_close(last, chunks[:, :, -1, 1::2])
    if length > 2048 and not is_complex:
        _, middle = selective_scan_fn(**steps_of(arguments, 0, 2048), return_last_state=True)
        assert_close(middle, chunks[:, :, 0, 1::2])
    bias = inputs["delta_bias"].values[:, None] if gated else 0
    elapsed = np.logaddexp(0, inputs["delta"].values + bias).sum(2)
    product = np.exp(elapsed[..., None] * inputs["A"].values)
    np.testing.assert_allclose(chunks[:, :, -1, ::2], product, rtol=1e-3, atol=1e-30)

    dout = random_like(expected, rng).tensor()
    wanted = gradients([selective_scan_fn(**arguments)], arguments, [dout])
    both = Input(np.zeros((2, 8, length)), frozen=True).tensor()
    results = low_level.bwd(*given, dout, x, out, both[:, 4:] if gated else None, softplus, gated)
    names = ["u", "delta", "A", "B", "C", "D", "delta_bias", *(["z", "out_z"] * gated)]
    for name, result in zip(names, results, strict=True):
        if name == "out_z":
            assert_close(result, expected)
        elif name in wanted:
            assert_close(result, wanted[name], name)
        else:
            assert result is None
    if gated:
        assert_equal(both[:, 4:], results[7])


def check_update(inputs):
    states = check_in_place(selective_state_update, selective_state_update_ref, inputs, "state")
    assert_close(*states, "state")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("states", [5, 8, 16, 328])
def test_update(device, rng, dtype, state_dtype, states):
    check_update(cases.state_update(rng, 5, (70,), states, dtype, state_dtype))


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("layout", ["first", "last", "first+offset", "first+gaps"])
def test_update_with_heads_on_views(device, rng, groups, layout):
    inputs = cases.state_update(rng, 2, (6, 10), 8, "bfloat16", groups=groups)
    for value in inputs.values():
        if isinstance(value, Input):
            value.layout = layout
    check_update(inputs)


def test_update_without_optional_inputs(device, rng):
    inputs = cases.state_update(rng, 2, (9,), 16) | {"dt": Input(rng.uniform(0, 1, (2, 9)))}
    check_update(inputs | {"D": None, "z": None, "dt_bias": None, "dt_softplus": False})


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_update_in_a_pool(device, rng, index_dtype):
    inputs = cases.state_update(rng, 5, (20,), 16)
    inputs["state"] = Input(rng.standard_normal((7, 20, 16)), frozen=True)
    check_update(inputs | {"state_batch_indices": Input([6, -1, 0, 7, 3], index_dtype)})


@pytest.mark.parametrize(
    "change, message",
    [
        (
            {"A": Input(np.ones((5, 16)))},
            r"selective_scan: A must have shape \[4, 16\], got \[5, 16\]",
        ),
        ({"B": Input(np.ones((2, 3, 16, 6)))}, "groups of B and C must divide 4 channels, got 3"),
        ({"C": Input(np.ones((2, 16, 7)))}, r"C must have shape \[2, 16, 6\], got \[2, 16, 7\]"),
        ({"delta": None}, "delta must be a tensor, got None"),
        (
            {"initial_state": Input(np.ones((2, 4, 8)))},
            r"initial_state must have shape \[2, 4, 16\]",
        ),
    ],
)
def test_bad_arguments(device, rng, change, message):
    with pytest.raises(ValueError, match=message):
        selective_scan_fn(**tensors(cases.scan(rng, (2, 4, 6)) | change))
