"""A model's attention mask, in the form that `flash_attention` takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

import paddle_kernels


@dataclass
class BlindRows:
    """Queries that see no key, such as left padding. The kernel gives them zeros, but the models
    hide keys with a finite number and so attend anyway. A loss or a Mamba layer may read that."""

    rows: slice
    is_blind: Tensor  # (batch, these rows, 1, 1)
    options: dict[str, Any]
    keys: int | None = None  # How many they attend to.
    keeps_scores: bool = False  # Otherwise the mask's size has rounded them away.

    @classmethod
    def among(cls, is_blind: NDArray[Any], place: Any) -> "BlindRows | None":
        """`is_blind` is (batch, queries)."""
        if not len(found := np.flatnonzero(is_blind.any(0))):
            return None
        rows = slice(int(found[0]), int(found[-1]) + 1)
        return cls(rows, paddle.to_tensor(is_blind[:, rows, None, None].copy(), place=place), {})

    def fill(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        q, options = q[:, self.rows], options | self.options
        if self.keys is not None:
            k, v = k[:, : self.keys], v[:, : self.keys]
        attend = paddle_kernels.flash_attention if self.keeps_scores else _attend_uniformly
        own = paddle.where(self.is_blind, attend(q, k, v, **options), out[:, self.rows])
        before = [out[:, : self.rows.start]] if self.rows.start else []
        after = [out[:, self.rows.stop :]] if self.rows.stop < out.shape[1] else []
        return paddle.concat([*before, own, *after], 1)


def _attend_uniformly(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The scores are zero, but q and k still get the gradients that pass through them."""
    attend: Any = paddle_kernels.flash_attention
    out = attend(q - q.detach(), k.detach(), v, **options)
    if k.stop_gradient or not paddle.is_grad_enabled():
        return out
    through_keys = attend(q.detach(), k - k.detach(), v.detach(), **options)
    return out + (through_keys - through_keys.detach())


class Mask:
    """Passes from a model to its attention layers in place of the dense mask."""

    def __init__(
        self, dense: Callable[[], Tensor | None], blind: BlindRows | None = None, **options: Any
    ) -> None:
        self._build, self.blind, self.options = dense, blind, options

    @cached_property
    def dense(self) -> Tensor | None:
        """For a layer that has to run its own code."""
        return self._build()

    @classmethod
    def of_padding(
        cls, keeps: NDArray[Any], queries: int, place: Any, dense: Callable[[], Tensor]
    ) -> "Mask":
        """Causal, and without the keys that `keeps` (batch, keys) drops."""
        if keeps.all():
            return cls(dense, causal=True)
        first_hidden = np.where(keeps, queries, 0).astype(np.int32)[:, None, :, None]
        blind = BlindRows.among(keeps.cumsum(1)[:, -queries:] == 0, place)
        bounds = paddle.to_tensor(first_hidden, place=place)
        return cls(dense, blind, causal=True, startend_row_indices=bounds)

    @classmethod
    def of_dense(cls, additive: Tensor) -> "Mask":
        """`additive` is (batch, 1, queries, keys)."""
        hidden = max(-(2.0**24), paddle.finfo(additive.dtype).min)
        sees = (additive > hidden).any(-1).numpy()[:, 0]
        if blind := BlindRows.among(~sees, additive.place):
            blind.options["mask"] = additive[:, :, blind.rows] > -np.inf
        return cls(lambda: additive, blind, mask=additive)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, alibi: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Gives (batch, queries, heads * size)."""
        own = self.options
        if alibi is not None:
            own = own | {"mask": alibi.reshape([q.shape[0], q.shape[2], 1, -1])}
        out: Any = paddle_kernels.flash_attention(q, k, v, **own, **options)
        return (self.blind.fill(out, q, k, v, **options) if self.blind else out).flatten(2)
