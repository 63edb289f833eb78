"""A quantised weight, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .._runtime import tiles
from .._runtime.loading import native
from .._runtime.translation import Opaque
from . import checkpoints
from .fields import FLOATS, check_format, checked

FORMAT_VERSION = 1
TENSORS = ("codes", "scales", "zeros", "order")


@dataclass(frozen=True, eq=False)
class QuantizedWeight(Opaque):
    """w[order[r], n] = (code[r, n] - zeros[g, n]) * scales[g, n], where g = r // group_size."""

    shape: tuple[int, int]  # (inputs, outputs)
    bits: int
    group_size: int | None
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None  # If None, each is 2 ** (bits - 1).
    order: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def kernel_arguments(self) -> list[Any]:
        sizes = self.shape[0], self.bits, self.group_size or 0
        return [self.codes, self.scales, self.zeros, self.order, *sizes]

    def copied_to(self, place: Any) -> "QuantizedWeight":
        return replace(
            self, **{name: t._copy_to(place, True) for name, t in self.tensors().items()}
        )

    def dequantize(self) -> Tensor:
        """(inputs, outputs), in the dtype of the scales."""
        return native("weight_only").dequantize(*self.kernel_arguments())

    def state_dict(self) -> dict[str, Tensor]:
        numbers = [FORMAT_VERSION, self.bits, self.group_size or 0, *self.shape]
        numbers += [self.zeros is not None, self.order is not None]
        header = paddle.to_tensor(np.array(numbers, np.int64), place=self.codes.place)
        return {"format": header, **self.tensors()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], prefix: str = "") -> "QuantizedWeight":
        """Checks each field, which is a tensor or an array whose key starts with `prefix`."""

        def field(name: str, shape: list[int | None], *dtypes: str) -> Tensor:
            return checked(
                "QuantizedWeight", prefix + name, state.get(prefix + name), shape, dtypes
            )

        def require(holds: object, name: str, words: str) -> None:
            if not holds:
                raise ValueError(f"QuantizedWeight: {prefix}{name} {words}")

        header = field("format", [None], "int64").tolist()
        version = header[0] if header else None
        require(version == FORMAT_VERSION, "format", f"has version {version}, and only 1 is known")
        require(len(header) == 7 and min(header) >= 0, "format", f"is damaged: {header}")
        _, bits, size, inputs, outputs, has_zeros, has_order = header
        check_format(f"QuantizedWeight: {prefix}format", bits, size or None)
        for name, is_present in (("zeros", has_zeros), ("order", has_order)):
            require(is_present or prefix + name not in state, name, "is not listed in format")
        groups: list[int | None] = [-(-inputs // size) if size else 1, outputs]
        codes = field("codes", [*tiles.codes_shape((inputs, outputs), bits)], "int32")
        zeros = field("zeros", groups, "uint8") if has_zeros else None
        order = field("order", [inputs], "int32") if has_order else None
        fits = zeros is None or zeros.numpy().max(initial=0) < 2**bits
        require(fits, "zeros", f"must fit in {bits} bits")
        is_permutation = order is None or np.array_equal(np.sort(order.numpy()), range(inputs))
        require(is_permutation, "order", "must name each input once")
        scales = field("scales", groups, *FLOATS)
        return cls((inputs, outputs), bits, size or None, codes, scales, zeros, order)

    @classmethod
    def from_paddle(
        cls, weight: Tensor, scale: Tensor, bits: int, *, arch: int = 80
    ) -> "QuantizedWeight":
        """From the results of `paddle.nn.quant.weight_quantize` with that `arch`."""
        return cls._packed(checkpoints.read_paddle(weight, scale, bits, arch))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = 128,
        checkpoint_format: str = "gptq",
    ) -> "QuantizedWeight":
        """The keywords are those of the checkpoint's quantisation config."""
        tensors = qweight, qzeros, scales, g_idx
        return cls._packed(checkpoints.read_gptq(*tensors, bits, group_size, checkpoint_format))

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = 128
    ) -> "QuantizedWeight":
        """From AWQ's 4-bit GEMM layout."""
        return cls._packed(checkpoints.read_awq(qweight, qzeros, scales, group_size))

    @classmethod
    def _packed(cls, given: checkpoints.Unpacked) -> "QuantizedWeight":
        def tensor(array: NDArray[Any] | None) -> Tensor:
            return None if array is None else paddle.to_tensor(array, place=given.scales.place)

        (inputs, outputs), codes = given.codes.shape, tensor(tiles.pack(given.codes, given.bits))
        others = given.scales, tensor(given.zeros), tensor(given.order)
        return cls((inputs, outputs), given.bits, given.group_size, codes, *others)
