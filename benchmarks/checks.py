"""Random inputs, and the comparison with float64 that precedes every timing."""

from collections.abc import Mapping, Sequence

import torch

# Of the relative error in the 2-norm. One rounding gives about a third of the half types' bounds.
_BOUNDS = {torch.bfloat16: 5e-3, torch.float16: 6e-4, torch.float32: 1e-4}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    return tensor.mT.contiguous().mT if layout == "channel-last" else tensor


def poisoned_like(tensor: torch.Tensor) -> torch.Tensor:
    """An output in which any element left unwritten fails the check."""
    return torch.full_like(tensor, torch.nan)


def in_float64(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.detach()).norm() / expected.detach().norm())


def check(op: str, actual: Mapping[str, torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for (name, tensor), reference in zip(actual.items(), expected, strict=True):
        error = relative_error(tensor, reference)
        if not error <= _BOUNDS[tensor.dtype]:
            raise SystemExit(f"error: {op}: {name} is off by {error:.2e} relative to float64")
