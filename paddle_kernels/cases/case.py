"""What a case is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

Arguments = dict[str, Any]
Option = TypeVar("Option")


class Role(Enum):
    ACTIVATION = auto()  # Under AMP it comes out of a matmul.
    PARAMETER = auto()
    CONSTANT = auto()  # A model asks for no gradient of it.
    STATE = auto()  # Is changed in place.


@dataclass
class Operand:
    """A tensor argument. Its values have yet to be rounded to its dtype."""

    values: Any
    dtype: str
    role: Role
    optional: bool = False


@dataclass
class Choices:
    """Decides a problem. This one takes the first of all options, which should use most tensors."""

    rng: np.random.Generator
    shape: tuple[int, int, int] = (2, 24, 50)  # Batch, channels, length. Weights know the channels.
    dtype: str = "float32"

    def among(self, *options: Option) -> Option:
        return options[0]

    def divisor(self, number: int) -> int:
        return self.among(*(d for d in range(1, max(number, 1) + 1) if number % d == 0))

    def parameter_dtype(self) -> str:
        return self.among(self.dtype, "float32")

    def activation(self, *shape: int, optional: bool = False) -> Operand:
        return Operand(self.rng.standard_normal(shape), self.dtype, Role.ACTIVATION, optional)

    def parameter(self, values: Any, dtype: str = "", optional: bool = False) -> Operand:
        return Operand(values, dtype or self.parameter_dtype(), Role.PARAMETER, optional)

    def state(self, *shape: int) -> Operand:
        return Operand(self.rng.standard_normal(shape), self.parameter_dtype(), Role.STATE)

    def indices(self, values: Any, optional: bool = True) -> Operand:
        return Operand(values, self.among("int32", "int64"), Role.CONSTANT, optional)

    def sequence_ids(self, with_padding: bool = False) -> Operand:
        batch, _, length = self.shape
        ids = (self.rng.random((batch, length)) < max(0.05, 3 / max(length, 4))).cumsum(1)
        return self.indices(np.where(with_padding & (ids % 4 == 2), -1, ids))

    def slots(self) -> tuple[int, Operand | None]:
        """The size of a state pool, and each row's index into it, of which some may lie outside."""
        batch = self.shape[0]
        if self.among(False, True):
            indices = self.rng.permutation(batch + 4)[:batch] - 1
            return batch + 2, self.indices(indices, optional=False)
        return batch, None


@dataclass(frozen=True)
class Case:
    """Both functions take `arguments` by keyword. A state counts among the results as well."""

    name: str
    extensions: Sequence[str]
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[[Choices], Arguments]
    differentiable: bool = True
    constant_outputs: Sequence[int] = ()
    roundings: int = 2  # The most that lie between an input and a result, in half precision.
    uses_paddles_kernels: bool = False  # Which not every build of Paddle has in half precision.
    takes_distributed: bool = False
    # Tensor cores multiply what is masked by zero, so a NaN there spreads within its batch row.
    masks_by_multiplying: bool = False
    # FP8 tensor cores add with about 14 bits, so on a GPU an fp32 result is only as good as fp16's.
    sums_coarsely: bool = False


def exported(name: str, module: str = "paddle_kernels") -> Callable[..., Any]:
    """Looks the function up when it is called, as its extension may be missing."""
    return lambda *given, **named: getattr(import_module(module), name)(*given, **named)
