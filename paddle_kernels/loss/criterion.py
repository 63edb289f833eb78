"""The loss's options, and its kernels on logits that may be one rank's part of the vocabulary."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from .._runtime.autograd import Tensors
from .._runtime.loading import native
from .._runtime.operator import Forward, Operator


@dataclass(frozen=True)
class Criterion:
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float  # 0 for none.
    z_loss: float
    group: Any = None
    first_label: int = 0
    vocabulary: int = 0  # Of all the group's ranks.

    def check(self, op: str) -> None:
        for name, holds, expected in (
            ("ignore_index", -(2**31) <= self.ignore_index < 2**31, "a 32-bit integer"),
            ("reduction", self.reduction in ("mean", "sum", "none"), '"mean", "sum" or "none"'),
            ("label_smoothing", 0 <= self.label_smoothing <= 1, "in [0, 1]"),
            ("softcap", 0 <= self.softcap < float("inf"), "positive and finite"),
            ("z_loss", 0 <= self.z_loss < float("inf"), "finite and at least 0"),
        ):
            if isinstance(value := getattr(self, name), Tensor):
                raise TypeError(f"{op}: {name} must be a number, got a tensor")
            if not holds:
                raise ValueError(f"{op}: {name} must be {expected}, got {value!r}")

    @property
    def attributes(self) -> tuple[int, float, float, float]:
        return self.ignore_index, self.label_smoothing, self.softcap, self.z_loss

    def split_over(self, group: Any, width: int, place: Any) -> "Criterion":
        """The ranks' parts follow one another, and may differ in width."""
        widths = _gathered(paddle.to_tensor([width], place=place), group).flatten().tolist()
        return replace(
            self, group=group, first_label=sum(widths[: group.rank]), vocabulary=sum(widths)
        )

    def losses(self, logits: Tensor, bias: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss and log-sum-exp, which are the same on every rank."""
        losses, lse, _ = native("loss").token_losses(logits, bias, labels, *self._part)
        if self.group is None or 0 in lse.shape:
            return losses, lse
        shares, parts = _gathered(paddle.stack([losses, lse]), self.group).unbind(1)
        peak = parts.max(0)
        lse = peak + (parts - peak).exp().sum(0).log()
        losses = shares.sum(0) + lse + self.z_loss * lse * lse
        is_ignored = labels.reshape(lse.shape) == self.ignore_index
        return paddle.where(is_ignored, paddle.zeros_like(losses), losses), lse

    def gradient(
        self,
        logits: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        lse: Tensor,
        dlosses: Tensor,
        in_place: bool,
    ) -> Tensor:
        return native("loss").logits_gradient(
            logits, bias, labels, *self._part, lse, dlosses, in_place
        )

    def losses_and_gradient(
        self, logits: Tensor, bias: Tensor | None, labels: Tensor, dlosses: Tensor
    ) -> Tensor:
        """Returns each token's loss, and leaves the gradient in the logits' place."""
        if self.group is None:
            options = (*self.attributes, dlosses)
            return native("loss").losses_and_gradient(logits, bias, labels, *options)
        losses, lse = self.losses(logits, bias, labels)
        self.gradient(logits, bias, labels, lse, dlosses, in_place=True)
        return losses

    @property
    def _part(self) -> tuple[object, ...]:
        return *self.attributes, self.first_label, self.vocabulary


def _gathered(tensor: Tensor, group: Any) -> Tensor:
    parts: list[Tensor] = []
    paddle.distributed.all_gather(parts, tensor, group)
    return paddle.stack(parts)


class SplitCrossEntropy(Operator):
    """Takes the logits, the labels and a `Criterion` with a group; gives each token's loss."""

    input_count = 2

    def forward(self, *arguments: Any) -> Tensors:
        return self.forward_for_backward(*arguments).outputs

    def forward_for_backward(self, *arguments: Any) -> Forward:
        logits, labels, criterion = arguments
        losses, lse = criterion.losses(logits.detach(), None, labels)
        return Forward([losses], [logits, labels, lse], partial(self._backward, criterion), [False])

    @staticmethod
    def _backward(criterion: Criterion, saved: Tensors, gradients: Tensors) -> Tensors:
        logits, labels, lse = saved
        return [criterion.gradient(logits, None, labels, lse, gradients[0], in_place=False), None]
