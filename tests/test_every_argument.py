"""Each operator refuses a bad argument by name, whichever it is and however it is called."""

from dataclasses import replace

import causal_conv1d_cuda_pd as conv
import fused_rope
import fused_softmax
import numpy as np
import paddle
import pytest
import selective_scan_cuda_pd as scan

from tests import cases
from tests.comparison import compare
from tests.operators import (
    EACH_CASE,
    changed,
    each,
    floats,
    has_state,
    names,
    problem,
    states,
    trained,
)
from tests.support import Input, assert_equal, tensors

EACH_MODE = pytest.mark.parametrize("frozen", [False, True], ids=["autograd", "direct"])


def inputs_for(case, rng, frozen):
    inputs = problem(case, rng, layout="first")
    return changed(inputs, trained(inputs), frozen=frozen)


@EACH_CASE
@EACH_MODE
def test_none_for_a_required_tensor(device, rng, case, frozen):
    inputs = inputs_for(case, rng, frozen)
    for name in names(inputs, lambda value: not value.optional):
        with pytest.raises((ValueError, TypeError), match=rf"\b{name} must be a tensor, got None"):
            case.function(**tensors(inputs) | {name: None})


@EACH_CASE
@EACH_MODE
def test_wrong_types(cpu, rng, case, frozen):
    inputs = inputs_for(case, rng, frozen)
    for name in names(inputs):
        with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
            case.function(**tensors(inputs) | {name: inputs[name].values})
    for name in (name for name, value in inputs.items() if isinstance(value, float)):
        for wrong in ("1", Input(np.ones(())).tensor()):
            with pytest.raises(TypeError, match=f"{name} must be a number"):
                case.function(**tensors(inputs) | {name: wrong})


@EACH_CASE
@EACH_MODE
def test_complex_for_a_real_tensor(device, rng, case, frozen):
    inputs = inputs_for(case, rng, frozen)
    for name in floats(inputs):
        wrong = replace(inputs[name], values=inputs[name].values + 1j, dtype="complex64")
        try:
            outputs = case.function(**tensors(inputs | {name: wrong}))
        except ValueError as error:
            assert " must " in str(error)
            continue
        # Only a tensor that is there for its shape may pass.
        unread = changed(inputs, [name], values=np.full(wrong.values.shape, np.nan))
        for pair in zip(outputs, case.function(**tensors(unread)), strict=True):
            assert_equal(*pair)


@EACH_CASE
@EACH_MODE
def test_scalar_for_a_tensor(cpu, rng, case, frozen):
    inputs = inputs_for(case, rng, frozen)
    for name in names(inputs):
        try:
            case.function(**tensors(scalar := changed(inputs, [name], values=np.ones(()))))
        except ValueError as error:
            assert " must " in str(error)
        else:  # It broadcasts.
            compare(case, scalar, rng)


@EACH_CASE
def test_tensor_without_memory(cpu, rng, case):
    inputs = inputs_for(case, rng, True)
    for name in names(inputs) if not case.uses_paddles_kernels else names(inputs)[:1]:
        arguments = tensors(inputs)
        arguments[name]._clear_data()
        with pytest.raises((ValueError, RuntimeError)):
            case.function(**arguments)


@each(has_state)
def test_state_that_shares_memory(device, rng, case):
    inputs = inputs_for(case, rng, True)
    for state in states(inputs):
        for name in set(floats(inputs)) - {state}:
            arguments = tensors(inputs)
            shape = arguments[name].shape
            arguments[name] = arguments[state].as_strided(shape, [0] * len(shape))
            with pytest.raises(ValueError, match=f"{state} is written .* share memory with {name}"):
                case.function(**arguments)
        arguments = tensors(inputs)
        pool = arguments[state]
        with pytest.raises(ValueError, match="its elements must not share memory"):
            case.function(
                **arguments | {state: pool.as_strided(pool.shape, [0, *pool.strides[1:]])}
            )


def plain_functions(rng):
    """The extensions' functions that autograd does not see: arguments, and the buffer if any."""
    x, weight, bias, _ = tensors(cases.conv(rng, (2, 4, 6))).values()
    dout, buffer, scores = x.clone(), x.clone(), x.unsqueeze(0)
    state = Input(np.ones((2, 4, 3))).tensor()
    u, *others, _ = tensors(cases.scan(rng, (2, 4, 6))).values()
    scanned = dict(
        zip(("u", "delta", "A", "B", "C", "D", "z", "delta_bias"), [u, *others], strict=True)
    )
    filters = {"x": x, "weight": weight, "bias": bias, "silu": True}
    convolved = filters | dict.fromkeys(["seq_idx", "initial_states"])
    flags = dict.fromkeys(["batch_first", "interleaved", "transpose_output", "backward"], False)
    return [
        (conv.causal_conv1d_fwd, convolved | {"final_states_out": state}, "final_states_out"),
        (
            conv.causal_conv1d_bwd,
            convolved
            | {"dout": dout, "dfinal_states": None, "dx": buffer, "return_dinitial_states": False},
            "dx",
        ),
        (
            conv.causal_conv1d_update,
            filters | {"conv_state": state, "cache_seqlens": None},
            "conv_state",
        ),
        (scan.fwd, scanned | {"delta_softplus": True}, None),
        (
            scan.bwd,
            scanned
            | {
                "dout": dout,
                "x": None,
                "out": None,
                "dz": buffer,
                "delta_softplus": True,
                "recompute_out_z": False,
            },
            "dz",
        ),
        (fused_softmax.forward, {"x": x, "mask": None, "scale": 1.0, "causal": False}, None),
        (fused_softmax.backward, {"dy": dout, "y": x, "scale": 1.0, "causal": False}, None),
        (
            fused_rope.rotate,
            {"t": scores, "other": None, "table": weight, "sin": None, "position_ids": None}
            | flags,
            None,
        ),
    ]


def test_plain_functions(device, rng):
    optional = {"bias", "D", "z", "delta_bias", "final_states_out", "dx", "dz"}
    for function, arguments, buffer in plain_functions(rng):
        version = buffer and arguments[buffer].inplace_version
        function(**arguments)
        assert not buffer or arguments[buffer].inplace_version > version
        given = {name for name, value in arguments.items() if isinstance(value, paddle.Tensor)}
        for name in given - optional:
            with pytest.raises(ValueError, match=f"{name} must be a tensor, got None"):
                function(**arguments | {name: None})
        for name in given - {buffer} if buffer else ():
            shape = arguments[name].shape
            alias = arguments[buffer].detach().as_strided(shape, [0] * len(shape))
            with pytest.raises(
                ValueError, match=f"{buffer} is written .* share memory with {name}"
            ):
                function(**arguments | {name: alias})


def test_overlap_is_exact(cpu, rng):
    """Interleaved views of one tensor may be a buffer and an input, if no element is in both."""
    values, weight = rng.standard_normal((4, 7, 13), "float32"), Input(np.ones((2, 2))).tensor()
    whole, outcomes = paddle.to_tensor(values), set()

    def window():
        steps = rng.integers(1, 4, 3)
        starts = [
            rng.integers(n - step * (size - 1))
            for n, step, size in zip(values.shape, steps, (2, 2, 4), strict=True)
        ]
        return tuple(
            slice(int(a), int(a + step * (size - 1) + 1), int(step))
            for a, step, size in zip(starts, steps, (2, 2, 4), strict=True)
        )

    for _ in range(200):
        read, written = window(), window()
        x = whole[read]
        try:
            conv.causal_conv1d_bwd(
                x, weight, None, x, None, None, None, whole[written], False, False
            )
            is_refused = False
        except ValueError:
            is_refused = True
        assert is_refused == np.shares_memory(values[read], values[written])
        outcomes.add(is_refused)
    assert outcomes == {False, True}
