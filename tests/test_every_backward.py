"""Under autograd, each operator does as one of Paddle's own does: right, or an error."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_kernels._runtime import autograd
from tests.comparison import check_case, compare
from tests.operators import (
    EACH_CASE,
    EACH_DIFFERENTIABLE,
    changed,
    cotangents_for,
    each,
    floats,
    has_state,
    problem,
    results_of,
    states,
    tracked,
    trained,
)
from tests.support import (
    Input,
    as_list,
    assert_close,
    assert_equal,
    gradients,
    held_bytes,
    tensors,
    to_numpy,
)

STALE = "modified by an inplace operation"


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, result in actual.items():
        assert_equal(result, expected[key], key)


def forward(case, rng, **options):
    """The arguments, the tracked outputs, their cotangents, and the right gradients."""
    inputs = problem(case, rng, **options)
    cotangents = cotangents_for(case, inputs, rng)
    results = results_of(case, inputs, cotangents)
    arguments, given = tensors(inputs), [cotangent.tensor() for cotangent in cotangents]
    right = {name: results[f"gradient of {name}"] for name in trained(inputs)}
    return arguments, tracked(case, case.function(**arguments)), given, right


@EACH_DIFFERENTIABLE
def test_each_input_frozen_alone_and_trainable_alone(device, rng, case):
    inputs = problem(case, rng, (1, 4, 6))
    cotangents, leaves = cotangents_for(case, inputs, rng), trained(inputs)
    expected = results_of(case, inputs, cotangents)
    for leaf in leaves:
        for frozen in ([leaf], [other for other in leaves if other != leaf]):
            for key, result in results_of(
                case, changed(inputs, frozen, frozen=True), cotangents
            ).items():
                assert_equal(result, expected[key], key)


@EACH_DIFFERENTIABLE
def test_backward_again_after_retaining_the_graph(device, rng, case):
    arguments, outputs, cotangents, right = forward(case, rng)
    paddle.autograd.backward(outputs, cotangents, retain_graph=True)
    paddle.autograd.backward(outputs, cotangents)
    for name, gradient in right.items():
        assert_close(arguments[name].grad, 2 * to_numpy(gradient), name)
    with pytest.raises((RuntimeError, SystemError), match="retain_graph"):
        paddle.autograd.backward(outputs, cotangents)


@EACH_DIFFERENTIABLE
def test_gradient_of_one_input_while_the_others_are_trainable(device, rng, case):
    arguments, outputs, cotangents, right = forward(case, rng)
    for name, expected in right.items():
        (gradient,) = paddle.grad(outputs, [arguments[name]], cotangents, retain_graph=True)
        assert_equal(gradient, expected, name)
    assert all(arguments[name].grad is None for name in right)


@EACH_DIFFERENTIABLE
def test_each_output_used_alone_behind_other_operators(device, rng, case):
    inputs = problem(case, rng, (2, 8, 2))
    cotangents = cotangents_for(case, inputs, rng)
    for used in range(len(cotangents)):
        alone = [
            Input(c.values * (i == used), c.dtype, frozen=True) for i, c in enumerate(cotangents)
        ]
        expected, arguments = results_of(case, inputs, alone), tensors(inputs)
        derived = {name: arguments[name] * 1 for name in trained(inputs)}
        tracked(case, case.function(**arguments | derived))[used].backward(alone[used].tensor())
        for name in trained(inputs):
            assert_close(arguments[name].grad, expected[f"gradient of {name}"], name)


@each(lambda case: case.constant_outputs)
def test_statistics_are_not_differentiable(device, rng, case):
    inputs = problem(case, rng)
    arguments = tensors(inputs)
    outputs = case.function(**arguments)
    assert [i for i, y in enumerate(outputs) if y.stop_gradient] == list(case.constant_outputs)
    leaf = arguments[trained(inputs)[0]]
    (outputs[-1].sum() + leaf.sum()).backward()
    assert (to_numpy(leaf.grad) == 1).all()


@EACH_DIFFERENTIABLE
@pytest.mark.parametrize("layout", ["first", "last", "first+offset"])
def test_tensor_changed_in_place_before_the_backward(device, rng, case, layout):
    inputs = problem(case, rng, layout=layout)
    cotangents = cotangents_for(case, inputs, rng)
    expected, refused = results_of(case, inputs, cotangents), []
    for target in [*floats(inputs), *range(len(as_list(case.function(**tensors(inputs)))))]:
        arguments = tensors(inputs)
        outputs = as_list(case.function(**arguments))
        victim = outputs[target] if isinstance(target, int) else arguments[target]
        with paddle.no_grad():  # Through a view, which shares the version as well as the memory.
            victim.detach()[(*[0] * (victim.ndim - 1), slice(1))].scale_(0, 3.0)
        try:
            actual = gradients(tracked(case, outputs), arguments, [c.tensor() for c in cotangents])
        except RuntimeError as error:
            assert STALE in str(error)
            refused.append(target)
            continue
        for name, gradient in actual.items():
            assert_equal(
                gradient, expected[f"gradient of {name}"], f"{name}, with {target} changed"
            )
    assert refused


@EACH_DIFFERENTIABLE
def test_hooks_on_outputs_change_the_gradient(device, rng, case):
    arguments, outputs, cotangents, right = forward(case, rng)
    for output in outputs:
        output.register_hook(lambda gradient: gradient * 2)
    paddle.autograd.backward(outputs, cotangents)
    for name, gradient in right.items():
        assert_close(arguments[name].grad, 2 * to_numpy(gradient), name)


@EACH_DIFFERENTIABLE
@pytest.mark.parametrize("through", ["inputs", "cotangents"])
def test_gradient_penalty_is_refused(device, rng, case, through):
    arguments, outputs, cotangents, right = forward(case, rng, layout="first")
    leaf = target = arguments[next(iter(right))]
    if through == "cotangents":
        target = cotangents[0]
        target.stop_gradient = False
    loss = sum((y * c).sum() for y, c in zip(outputs, cotangents, strict=True))
    (gradient,) = paddle.grad([loss], [leaf], create_graph=True)
    assert_equal(gradient, right[next(iter(right))])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        paddle.grad([(gradient * gradient).sum() + target.sum()], [target])


@EACH_CASE
def test_gradient_of_any_other_input_is_right_or_refused(device, rng, case):
    inputs = problem(case, rng, layout="first")
    for name in set(floats(inputs)) - set(trained(inputs)):
        learning = changed(inputs, [name], frozen=False)
        if case.differentiable:
            compare(case, learning, rng)
            continue
        for index in range(len(as_list(case.function(**tensors(inputs)))) + len(states(inputs))):
            arguments = tensors(learning)
            leaf = arguments[name]
            arguments[name] = leaf.clone()
            results = [*as_list(case.function(**arguments)), *map(arguments.get, states(inputs))]
            with pytest.raises(NotImplementedError, match=f"has no gradient for {name}"):
                paddle.grad([results[index].sum() + leaf.sum()], [leaf])


@each(has_state)
def test_updates_tell_autograd_that_the_state_changed(device, rng, case):
    inputs = problem(case, rng)
    for name in states(inputs):
        arguments = tensors(inputs)
        factor = Input(np.ones(1)).tensor()
        product = factor * arguments[name]
        case.function(**arguments)
        with pytest.raises(RuntimeError, match=STALE):
            product.sum().backward()


class Packed:
    def __init__(self, tensor):
        self.tensor = tensor


@EACH_DIFFERENTIABLE
@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 never frees what a hook packed")
def test_what_a_hook_packed_is_freed(device, rng, case):
    alive = weakref.WeakSet()

    def pack(tensor):
        alive.add(packed := Packed(tensor))
        return packed

    with paddle.autograd.saved_tensors_hooks(pack, lambda packed: packed.tensor):
        outputs = case.function(**tensors(problem(case, rng)))
    assert alive
    del outputs
    assert not alive


@EACH_DIFFERENTIABLE
def test_memory_is_freed_without_a_backward_or_a_garbage_collection(device, rng, case):
    arguments = tensors(problem(case, rng, (4, 64, 256)))
    one = to_numpy(as_list(case.function(**arguments))[0]).size * 2
    before = held_bytes()
    calls = len(autograd._calls)
    gc.disable()
    try:
        for _ in range(20):
            case.function(**arguments)
        assert held_bytes() - before < one and len(autograd._calls) <= calls
    finally:
        gc.enable()


@EACH_DIFFERENTIABLE
@pytest.mark.parametrize("layout", ["last", "last+gaps", "first+upended", "first+offset"])
def test_saved_tensors_can_be_offloaded(device, rng, case, layout):
    inputs = problem(case, rng, layout=layout)
    cotangents = cotangents_for(case, inputs, rng)
    offloading = paddle.autograd.saved_tensors_hooks(
        lambda tensor: (tensor.numpy(), tensor.place),
        lambda kept: paddle.to_tensor(kept[0], place=kept[1]),
    )

    def offloaded(**arguments):
        with offloading:
            return case.function(**arguments)

    expected = results_of(case, inputs, cotangents)
    for key, result in results_of(case, inputs, cotangents, offloaded).items():
        assert_close(result, expected[key], key)


@EACH_CASE
def test_without_gradients(device, rng, case, deterministic):
    inputs = problem(case, rng)
    learning = changed(inputs, set(floats(inputs)) - set(states(inputs)), frozen=False)
    with paddle.no_grad():
        outputs = as_list(case.function(**tensors(learning)))
    for output, expected in zip(outputs, as_list(case.function(**tensors(inputs))), strict=True):
        assert output.stop_gradient
        assert_equal(output, expected)


@EACH_DIFFERENTIABLE
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(device, rng, case, reentrant):
    inputs = problem(case, rng)
    cotangents, leaves = cotangents_for(case, inputs, rng), trained(inputs)

    def recomputed(**arguments):
        def block(*given):
            results = as_list(case.function(**arguments | dict(zip(leaves, given, strict=True))))
            return tuple(results) if len(results) > 1 else results[0]

        given = map(arguments.get, leaves)
        return recompute(block, *given, use_reentrant=reentrant, preserve_rng_state=False)

    assert_same(
        results_of(case, inputs, cotangents, recomputed), results_of(case, inputs, cotangents)
    )


@EACH_DIFFERENTIABLE
@pytest.mark.parametrize("layout", ["first", "last"])
def test_repeated_backward_is_bit_identical(device, rng, case, layout, deterministic):
    arguments, outputs, cotangents, right = forward(case, rng, shape=(3, 96, 600), layout=layout)
    for _ in range(20 if device == "gpu" else 3):
        assert_same(gradients(outputs, arguments, cotangents, retain_graph=True), right)


@EACH_DIFFERENTIABLE
def test_gradient_shared_with_a_residual_branch(device, rng, case):
    """Paddle hands both terms of a sum the same gradient, so neither may change it."""

    def with_branch(function):
        def both(branch, **arguments):
            first, *others = tracked(case, function(**arguments))
            return [branch * 2 + first, *others]

        return both

    inputs = problem(case, rng, layout="first")
    branch = cotangents_for(case, inputs, rng)[0]
    branch.frozen = False
    function, reference = map(with_branch, (case.function, case.reference))
    both = replace(case, function=function, reference=reference, constant_outputs=())
    check_case(both, inputs | {"branch": branch}, rng)


def test_each_works_as_the_first_operator_of_a_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork.
    command = [sys.executable, "-m", "tests.first_calls"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
