"""The shipped cases, as the tests of every operator use them."""

from dataclasses import dataclass, replace

import numpy as np
import paddle
import pytest

from paddle_kernels.builder.extensions import EXTENSIONS
from paddle_kernels.cases import all_cases
from paddle_kernels.cases.case import Choices, Operand, Role
from tests.support import Input, as_list, random_like, tensors

CASES = all_cases()
BY_NAME = {case.name: case for case in CASES}


def each(holds=lambda case: True):
    return pytest.mark.parametrize("case", [*filter(holds, CASES)], ids=lambda case: case.name)


EACH_CASE = each()
EACH_DIFFERENTIABLE = each(lambda case: case.differentiable)
EACH_KERNEL = each(lambda case: not case.uses_paddles_kernels)


@dataclass
class OtherChoices(Choices):
    """Takes the option at this index, or the last."""

    index: int = 0

    def among(self, *options):
        return options[min(self.index, len(options) - 1)]


def dtypes_of(case):
    """On the current device, from the most precise."""
    if paddle.get_device() == "cpu":
        return "float32", "float16", "bfloat16"
    return EXTENSIONS[case.extensions[0]].gpu_dtypes


def as_inputs(case, arguments, layout="first"):
    """`layout` is that of the activations. What a model would train is trainable."""

    def as_input(operand):
        trains = case.differentiable and operand.role in (Role.ACTIVATION, Role.PARAMETER)
        is_laid_out = operand.role is Role.ACTIVATION and operand.values.ndim > 1
        own = layout if is_laid_out else "first"
        return Input(operand.values, operand.dtype, own, not trains, operand.role, operand.optional)

    return {k: as_input(v) if isinstance(v, Operand) else v for k, v in arguments.items()}


def problem(case, rng, shape=(2, 8, 40), layout="last", dtype=None, variant=0):
    choices = OtherChoices(rng, shape, dtype or dtypes_of(case)[0], variant)
    return as_inputs(case, case.arguments(choices), layout)


def names(inputs, holds=lambda value: True):
    return [name for name, value in inputs.items() if isinstance(value, Input) and holds(value)]


def trained(inputs):
    return names(inputs, lambda value: not value.frozen)


def floats(inputs):
    return names(inputs, lambda value: value.values.dtype.kind == "f")


def states(inputs):
    return names(inputs, lambda value: value.role is Role.STATE)


def has_state(case):
    arguments = case.arguments(Choices(np.random.default_rng(0), (1, 1, 1)))
    return bool(states(as_inputs(case, arguments)))


def changed(inputs, keys, **fields):
    return inputs | {key: replace(inputs[key], **fields) for key in keys}


def tracked(case, outputs):
    """The outputs that have a gradient."""
    return [y for index, y in enumerate(as_list(outputs)) if index not in case.constant_outputs]


def without_constants(case, function):
    return lambda **arguments: tracked(case, function(**arguments))


def cotangents_for(case, inputs, rng):
    return [random_like(y, rng) for y in tracked(case, case.function(**tensors(inputs)))]


def results_of(case, inputs, cotangents, function=None, arguments=None):
    """The outputs, the gradients and the states, by name."""
    arguments = arguments or tensors(inputs)
    outputs = as_list((function or case.function)(**arguments))
    if trained(inputs):
        given = [c.tensor() if isinstance(c, Input) else c for c in cotangents]
        pairs = [
            pair
            for pair in zip(tracked(case, outputs), given, strict=True)
            if not pair[0].stop_gradient
        ]
        paddle.autograd.backward(*map(list, zip(*pairs, strict=True)))
    return (
        {f"output {index}": output for index, output in enumerate(outputs)}
        | {f"gradient of {name}": arguments[name].grad for name in trained(inputs)}
        | {name: arguments[name] for name in states(inputs)}
    )
