"""Kernel time with a cold L2, from PyTorch's profiler."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import median

import torch
from torch.autograd.profiler import profile

from .report import Row

Call = Callable[[], object]
_REPEATS, _SHORT_REPEATS, _SHORT_US = 15, 75, 10


def gpu_name() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmark needs a CUDA GPU, and PyTorch sees none")
    return torch.cuda.get_device_name()


@cache
def _eviction_buffer() -> torch.Tensor:
    size = 4 * torch.cuda.get_device_properties(0).L2_cache_size
    return torch.zeros(size // 4, dtype=torch.int32, device="cuda")


def _empty_l2() -> None:
    # torch.compile's loads can pin their lines, which then outlast any amount of other traffic.
    torch.cuda.synchronize()
    if error := ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache():
        raise RuntimeError(f"cannot unpin L2: CUDA error {error}")
    _eviction_buffer().bitwise_not_()  # No operator uses it, so it also separates the calls.


def kernel_times(calls: Sequence[Call]) -> list[float]:
    """For each call, the median of the summed time of all its kernels, copies and fills, in us."""
    times = _medians(calls, _REPEATS)
    return _medians(calls, _SHORT_REPEATS) if min(times) < _SHORT_US else times


def _medians(calls: Sequence[Call], repeats: int) -> list[float]:
    _empty_l2()
    for call in calls:
        call()
    torch.cuda.synchronize()
    with profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiler:
        for call in [*calls] * repeats:  # In turn, so that all see the same clocks.
            _empty_l2()
            call()
        torch.cuda.synchronize()
    # The raw events: the profiler's own list takes longer to build than the calls take to run.
    events = profiler.kineto_results.events()
    totals: list[float] = []
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.device_type() != torch.autograd.DeviceType.CUDA:
            continue
        if "bitwise_not" in event.name():
            totals.append(0)
        else:
            totals[-1] += event.duration_ns() / 1000
    if len(totals) != len(calls) * repeats:
        raise RuntimeError(f"the profiler saw {len(totals)} of {len(calls) * repeats} calls")
    return [round(median(totals[index :: len(calls)]), 2) for index in range(len(calls))]


def peak_megabytes(call: Call) -> int:
    """The peak beyond what was held before, and beyond the call's results."""
    torch.cuda.reset_peak_memory_stats()
    _results = call()
    return round((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6)


def measure(
    labels: tuple[str, str, Sequence[int], str],
    ours: Call,
    floor: Call | None,
    peers: Mapping[str, Call],
    dtype: torch.dtype = torch.bfloat16,
) -> Row:
    """`labels` are the row's op, direction, shape and layout."""
    ours_us, *others = kernel_times([ours, *peers.values(), *([floor] if floor else [])])
    floor_us = others.pop() if floor else None
    peers_us = dict(zip(peers, others, strict=True))
    return Row(*labels, ours_us, floor_us, peers_us, str(dtype).removeprefix("torch."))


def with_backward(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], dout: torch.Tensor
) -> tuple[Call, Call]:
    """A peer's forward and backward, through autograd."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return (
        lambda: function(*leaves),
        lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True),
    )


def floors(x: torch.Tensor, y: torch.Tensor) -> tuple[Call, Call]:
    """Elementwise kernels over a forward's bytes (read, write) and a backward's (two reads)."""
    return (lambda: x * 2), (lambda: x + y)
