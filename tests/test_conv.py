import causal_conv1d_cuda_pd as low_level
import numpy as np
import paddle
import pytest

from paddle_kernels import (
    causal_conv1d_fn,
    causal_conv1d_ref,
    causal_conv1d_update,
    causal_conv1d_update_ref,
)
from tests import cases
from tests.support import (
    DTYPES,
    EACH_LAYOUT,
    LAYOUTS,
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


def check_conv(inputs, rng):
    return check(causal_conv1d_fn, causal_conv1d_ref, inputs, rng)


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        *[(2, 64, 512), (3, 40, 197), (2, 7, 1023), (1, 8, 4099), (2, 1, 9), (4, 12, 1)],
        # Many rows of an odd length have a GPU kernel of their own.
        *[(9, 8, 17), (40, 24, 49), (70, 12, 18), (8, 16, 197), (11, 8, 1023), (9, 3, 49)],
    ],
    ids=str,
)
def test_any_shape(device, rng, layout, dtype, shape):
    (out,) = check_conv(cases.conv(rng, shape, dtype, layout), rng)
    if min(shape[1:]) > 1:
        assert out.strides[1 if layout == "last" else 2] == 1


@EACH_LAYOUT
@pytest.mark.parametrize("weight_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(3, 36, 24), (3, 1540, 251), (2, 1540, 392)], ids=str)
def test_prompts(gpu, rng, layout, weight_dtype, shape):
    inputs = cases.conv(rng, shape, "bfloat16", layout, weight_dtype=weight_dtype)
    check_conv(inputs, rng), check_conv(inputs | {"bias": None}, rng)


@pytest.mark.parametrize("batch", [2, 9])
def test_nan_stays_in_its_row(device, rng, batch):
    inputs = cases.conv(rng, (batch, 8, 21), "bfloat16")
    inputs["x"].values[:, 1::2] = np.nan
    dout = Input(inputs["x"].values, "bfloat16", frozen=True).tensor()
    arguments = tensors(inputs)
    out = causal_conv1d_fn(**arguments)
    dx, dweight, dbias = map(to_numpy, gradients([out], arguments, [dout]).values())
    for values in (to_numpy(out)[:, ::2], dx[:, ::2], dweight[::2], dbias[::2]):
        assert np.isfinite(values).all()


@EACH_LAYOUT
@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("activation", [None, "swish"])
def test_any_width(device, rng, layout, width, activation):
    inputs = cases.conv(rng, (2, 12, 301), "float16", layout, width, "float32")
    check_conv(inputs | {"activation": activation}, rng)


@pytest.mark.parametrize("layout", ["first+offset", "last+offset", "first+gaps", "last+gaps"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_views(device, rng, layout, dtype):
    shape = (2, 64, 384)
    inputs = cases.conv(rng, shape, dtype, layout) | cases.conv_states(rng, shape, 4, dtype, layout)
    inputs["weight"].layout, inputs["bias"].layout = layout, "first+gaps"
    check_conv(inputs, rng)


@EACH_LAYOUT
@pytest.mark.parametrize("shape", [(65536 + 1, 2, 3), (1, 65536 + 4, 5)], ids=str)
def test_many_batches_and_channels(device, rng, layout, shape):
    check_conv(cases.conv(rng, shape, layout=layout), rng)


@EACH_LAYOUT
@pytest.mark.parametrize("length", [63, 65, 4099])
@pytest.mark.parametrize("width, index_dtype", [(4, "int32"), (3, "int64"), (7, "int32")])
def test_packed_sequences(device, rng, layout, length, width, index_dtype):
    ids = cases.sequence_ids(rng, 2, length, index_dtype, padding=True)
    inputs = cases.conv(rng, (2, 8, length), "bfloat16", layout, width)
    (out,) = check_conv(inputs | {"seq_idx": ids}, rng)
    assert not to_numpy(out).swapaxes(1, 2)[ids.values < 0].any()


@EACH_LAYOUT
@pytest.mark.parametrize("length", [1, 2, 3, 70, 2050])
@pytest.mark.parametrize("width", [2, 4, 8])
def test_states(device, rng, layout, length, width):
    shape = (2, 8, length)
    inputs = cases.conv(rng, shape, layout=layout, width=width)
    check_conv(inputs | cases.conv_states(rng, shape, width, layout=layout), rng)


@EACH_LAYOUT
@pytest.mark.parametrize(
    "shape, width", [((4, 8, 31), 4), ((16, 1536, 255), 4), ((9, 8, 29), 8)], ids=str
)
def test_states_where_a_threads_steps_start_just_after_a_rows(device, rng, layout, shape, width):
    inputs = cases.conv(rng, shape, layout=layout, width=width)
    check_conv(inputs | cases.conv_states(rng, shape, width, layout=layout), rng)


def test_states_of_width_1_and_of_no_steps(device, rng):
    inputs = cases.conv(rng, (2, 8, 5), width=1) | cases.conv_states(rng, (2, 8), 1)
    arguments = tensors(inputs)
    out, final = causal_conv1d_fn(**arguments)
    assert final.shape == [2, 8, 0]
    assert_equal(
        out, check_conv(inputs | {"initial_states": None, "return_final_states": False}, rng)[0]
    )
    out.sum().backward()
    assert arguments["x"].grad.shape == [2, 8, 5]
    arguments = tensors(cases.conv(rng, (2, 8, 0)) | cases.conv_states(rng, (2, 8), 4))
    assert_equal(causal_conv1d_fn(**arguments)[1], arguments["initial_states"])


def test_result_added_to_its_own_input(device, rng):
    x, weight, _, _ = tensors(cases.conv(rng, (2, 8, 5))).values()
    h = x * 2
    h.add_(causal_conv1d_fn(h, weight))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


def test_buffer_that_needs_a_gradient_follows_the_final_states(device, rng):
    def from_buffer(initial_states, **others):
        buffer = initial_states.clone()
        return causal_conv1d_fn(**others, initial_states=buffer, final_states_out=buffer)[0], buffer

    check(
        from_buffer,
        causal_conv1d_ref,
        cases.conv(rng, (2, 8, 2)) | cases.conv_states(rng, (2, 8), 4),
        rng,
    )


@pytest.mark.parametrize("length", [5, 37, 64])
@EACH_LAYOUT
def test_nan_in_the_last_step_reaches_only_the_last_tap(device, rng, layout, length):
    inputs = cases.conv(rng, (2, 8, length), layout=layout) | {"activation": None}
    inputs["x"].values[:, :, -1] = np.nan
    arguments = tensors(inputs)
    causal_conv1d_fn(**arguments).sum().backward()
    assert (np.isnan(to_numpy(arguments["weight"].grad)) == [False, False, False, True]).all()


@EACH_LAYOUT
def test_split_run_equals_whole_run(device, rng, layout):
    def in_pieces(x, **others):
        outputs, states = [], None
        for start, end in [(0, 1), (1, 3), (3, 4), (4, 20)]:
            out, states = causal_conv1d_fn(
                x[:, :, start:end], **others, initial_states=states, return_final_states=True
            )
            outputs.append(out)
        return paddle.concat(outputs, 2)

    check(in_pieces, causal_conv1d_ref, cases.conv(rng, (2, 8, 20), layout=layout), rng)


@pytest.mark.parametrize("frozen", [False, True])
def test_final_states_may_overwrite_the_initial_ones(device, rng, frozen):
    inputs = cases.conv(rng, (2, 8, 2)) | cases.conv_states(rng, (2, 8), 4)
    for name in ("x", "weight", "bias", "initial_states"):
        inputs[name].frozen = frozen or name == "initial_states"

    def in_place(initial_states, **others):
        buffer = initial_states.clone()
        out, final = causal_conv1d_fn(**others, initial_states=buffer, final_states_out=buffer)
        assert_equal(buffer, final)
        return out, final

    check(in_place, causal_conv1d_ref, inputs, rng)


@EACH_LAYOUT
def test_an_infinity_reaches_only_its_own_window(device, rng, layout):
    inputs = cases.conv(rng, (1, 8, 32), layout=layout, width=2) | {"activation": None}
    inputs["x"].values[:, :, 10] = np.inf
    finite = np.isfinite(to_numpy(causal_conv1d_fn(**tensors(inputs))))
    assert np.flatnonzero(~finite.all((0, 1))).tolist() == [10, 11]


@EACH_LAYOUT
@pytest.mark.parametrize("dout_layout", LAYOUTS)
def test_low_level_contract(device, rng, layout, dout_layout):
    shape = (2, 16, 40)
    arguments = tensors(cases.conv(rng, shape, layout=layout) | {"bias": None})
    x, weight = arguments["x"], arguments["weight"]
    expected = causal_conv1d_fn(**arguments)
    assert_equal(low_level.causal_conv1d_fwd(x, weight, None, None, None, None, True), expected)

    dout = random_like(expected, rng)
    wanted = gradients([expected], arguments, [dout.tensor()])
    dout.layout = dout_layout
    both = Input(np.zeros((2, 32, 40)), layout=layout, frozen=True).tensor()
    dx, dweight, dbias, dinitial = low_level.causal_conv1d_bwd(
        x, weight, None, dout.tensor(), None, None, None, both[:, :16], False, True
    )
    assert dbias is None and dinitial is None
    assert_close(dweight, wanted["weight"])
    assert_close(dx, wanted["x"])
    assert_equal(both[:, :16], dx)
    assert not to_numpy(both)[:, 16:].any()


def check_update(inputs):
    assert_equal(
        *check_in_place(causal_conv1d_update, causal_conv1d_update_ref, inputs, "conv_state")
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("steps", [(), (1,), (3,), (9,)], ids=str)
@pytest.mark.parametrize("width, size", [(4, 3), (4, 4), (2, 4), (1, 1), (2, 6), (8, 7)])
@pytest.mark.parametrize("ring", [False, True])
def test_update(device, rng, dtype, steps, width, size, ring):
    inputs = cases.conv(rng, (3, 70, *steps), dtype, "last+gaps", width)
    inputs["conv_state"] = Input(rng.standard_normal((3, 70, size)), dtype, "last", frozen=True)
    if ring:
        inputs["cache_seqlens"] = Input(rng.integers(0, 100, 3), rng.choice(["int32", "int64"]))
    check_update(inputs)


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_update_in_a_pool(device, rng, index_dtype):
    inputs = cases.conv(rng, (4, 20))
    inputs["conv_state"] = Input(rng.standard_normal((6, 20, 4)), frozen=True)
    check_update(inputs | {"conv_state_indices": Input([5, -1, 0, 6], index_dtype)})


@pytest.mark.parametrize(
    "change, message",
    [
        (
            {"x": Input(np.ones((2, 4)))},
            r"causal_conv1d_fwd: x must have 3 axes, got shape \[2, 4\]",
        ),
        ({"weight": Input(np.ones((4, 9)))}, "weight must have 1 to 8 taps, got 9"),
        ({"weight": None}, "weight must be a tensor, got None"),
        ({"bias": Input(np.ones(5))}, r"bias must have shape \[4\], got \[5\]"),
        ({"seq_idx": Input(np.ones((2, 6)))}, "seq_idx must be int32 or int64, got float32"),
        (
            {
                "seq_idx": Input(np.ones((2, 6)), "int32"),
                "initial_states": Input(np.ones((2, 4, 3))),
            },
            "initial_states must be None when seq_idx is given",
        ),
    ],
)
def test_bad_arguments(device, rng, change, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d_fn(**tensors(cases.conv(rng, (2, 4, 6)) | change))


def test_unknown_activation(cpu, rng):
    with pytest.raises(NotImplementedError, match="got 'relu'"):
        causal_conv1d_fn(**tensors(cases.conv(rng, (2, 4, 6)) | {"activation": "relu"}))


def test_update_state_too_short(device, rng):
    inputs = cases.conv(rng, (2, 4)) | {"conv_state": Input(np.ones((2, 4, 2)))}
    with pytest.raises(ValueError, match="conv_state must hold at least 3 steps, got 2"):
        causal_conv1d_update(**tensors(inputs))
