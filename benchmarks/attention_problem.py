"""One attention backward: its inputs, its float64 answer, our kernel and PyTorch's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .checks import check, normal, poisoned_like, relative_error
from .entry_points import Kernels
from .timing import Call, with_backward

_BACKENDS = {"fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def sdpa(
    name: str, causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    """One of PyTorch's backends, on tensors with heads first."""
    with sdpa_kernel(_BACKENDS[name]):
        is_grouped = k.shape[1] != q.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=is_grouped)


class Problem:
    def __init__(
        self,
        shape: Sequence[int],
        causal: bool,
        key_heads: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        document_ends: torch.Tensor | None = None,
    ) -> None:
        """`shape` is (batch, length, heads, head size), and `document_ends` (batch, length)."""
        batch, length, heads, size = self.shape = shape
        self.causal, self.document_ends = causal, document_ends
        self.q, self.dout = (normal(*shape, dtype=dtype) for _ in range(2))
        self.k, self.v = (
            normal(batch, length, key_heads or heads, size, dtype=dtype) for _ in range(2)
        )
        self.out, self.lse = (
            torch.empty_like(self.q),
            self.q.new_empty(batch, heads, length).float(),
        )
        self.exact = [torch.zeros_like(t, dtype=torch.float64) for t in (self.q, self.k, self.v)]
        for row in range(batch):
            for head in range(heads):
                self._solve(row, head, head * self.k.shape[2] // heads)

    def _solve(self, row: int, head: int, key_head: int) -> None:
        heads = (head, key_head, key_head)
        q, k, v = leaves = [
            tensor[row, :, index].double().requires_grad_()
            for tensor, index in zip((self.q, self.k, self.v), heads, strict=True)
        ]
        scores = q * self.shape[3] ** -0.5 @ k.T
        place = torch.arange(len(q), device="cuda")
        if self.causal:
            scores.masked_fill_(place[:, None] < place, -torch.inf)
        if self.document_ends is not None:
            scores.masked_fill_(place[:, None] >= self.document_ends[row], -torch.inf)
        out = scores.softmax(1) @ v
        self.out[row, :, head], self.lse[row, head] = out.detach(), scores.detach().logsumexp(1)
        gradients = torch.autograd.grad(out, leaves, self.dout[row, :, head].double())
        for total, index, gradient in zip(self.exact, heads, gradients, strict=True):
            total[row, :, index] += gradient

    def errors(self, gradients: Sequence[torch.Tensor]) -> list[float]:
        return [relative_error(*pair) for pair in zip(gradients, self.exact, strict=True)]

    def ours(self, kernels: Kernels, **options: object) -> tuple[Call, list[torch.Tensor]]:
        """Checks the gradients, and returns them after the call."""
        batch, length, heads, size = self.shape
        gradients = {f"d{name}": poisoned_like(getattr(self, name)) for name in "qkv"}
        fields: dict[str, Any] = {"batch": batch, "heads": heads, "key_heads": self.k.shape[2]}
        fields.update(queries=length, keys=length, head_size=size, causal=self.causal)
        fields.update(q=self.q, k=self.k, v=self.v, out=self.out, lse=self.lse, dout=self.dout)
        if self.document_ends is not None:
            bounds = self.document_ends[:, None, :, None]
            fields.update(row_bounds=bounds, bound_heads=1, bound_count=1)
        call = kernels.bind("attention_backward", **(fields | gradients | options))
        check("attention", gradients, self.exact)
        return call, list(gradients.values())

    def peer(self, forward: Callable[..., torch.Tensor]) -> tuple[Call, Sequence[torch.Tensor]]:
        """The backward of a function of q, k and v that takes heads first, and its gradients."""
        backward: Any = with_backward(
            lambda *qkv: forward(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2),
            (self.q, self.k, self.v),
            self.dout,
        )[1]
        return backward, backward()

    def sdpa(self, name: str) -> tuple[Call, Sequence[torch.Tensor]]:
        return self.peer(partial(sdpa, name, self.causal))
