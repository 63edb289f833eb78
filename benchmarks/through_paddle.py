"""Times the installed Python functions under Paddle's autograd, to expose any copy they add.

Times run between two CUDA events, so unlike the profiler's they include the gaps between kernels.
For decoding they are the host's.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
import paddle
from paddle import Tensor

import paddle_kernels
from paddle_kernels._runtime.loading import require

from . import shapes
from .report import Row

_REPEATS = 15
_QUEUED = 200  # Few enough calls that the GPU's queue never fills.
# Copying this much empties L2, and lasts long enough for the host to queue a call behind it.
_EVICTION_BYTES = 2 << 30


def gpu_name() -> str:
    if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() == 0:
        raise SystemExit("error: the benchmark needs a CUDA GPU, and Paddle sees none")
    return paddle.device.cuda.get_device_name()


class _Event:
    """A CUDA event on Paddle's stream. Those of Paddle 2.6 cannot tell the time."""

    # Any extension leads to the CUDA runtime that it was linked with.
    _cuda = ctypes.CDLL(str(Path(require("fused_ln").__path__[0], "_native.so")))

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p()
        self._call("cudaEventCreate", ctypes.byref(self._handle))

    def record(self) -> None:
        stream = ctypes.c_void_p(paddle.device.current_stream().stream_base.cuda_stream)
        self._call("cudaEventRecord", self._handle, stream)

    def microseconds_until(self, end: "_Event") -> float:
        milliseconds = ctypes.c_float()
        self._call("cudaEventElapsedTime", ctypes.byref(milliseconds), self._handle, end._handle)
        return 1000 * milliseconds.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")


class _Timer:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._buffer = paddle.to_tensor(np.ones(_EVICTION_BYTES // 8))
        self._events = [_Event() for _ in range(4)]
        self._pool = self._random.standard_normal(1_000_003, np.float32)

    def normal(self, *shape: int, layout: str = "", dtype: str = "bfloat16") -> Tensor:
        order = [0, 2, 1] if layout == "channel-last" else list(range(len(shape)))
        values = self._random.permutation(self._pool)
        if dtype == "bfloat16":  # Paddle reads uint16 as bfloat16.
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        return paddle.to_tensor(np.resize(values, [shape[axis] for axis in order])).transpose(order)

    def rows(
        self, op: str, layout: str, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Iterator[Row]:
        shape = inputs[0].shape
        dout = self.normal(*shape, layout=layout)
        times = [self._once(function, inputs, dout) for _ in range(_REPEATS + 1)][1:]
        for direction, column in zip(("fwd", "bwd"), zip(*times, strict=True), strict=True):
            yield Row(op, direction, shape, layout, round(median(column), 2))

    def _once(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor
    ) -> list[float]:
        events = self._events

        def start(event: _Event) -> None:
            self._buffer.clone()
            event.record()

        # Identity layers at both ends time our backward alone: not the engine's copy of the
        # gradient that it is given, and not the accumulation into leaves.
        leaves = [tensor.detach() for tensor in inputs]
        for leaf in leaves:
            leaf.stop_gradient = False
        passed = _Probe.apply(events[3].record, lambda: [None] * len(leaves), *leaves)
        start(events[0])
        out = function(*passed)
        events[1].record()
        (out,) = _Probe.apply(lambda: start(events[2]), lambda: [dout], out)
        out.backward(dout)
        paddle.device.synchronize()
        return [events[i].microseconds_until(events[i + 1]) for i in (0, 2)]


class _Probe(paddle.autograd.PyLayer):
    """Passes tensors through; its backward calls `on_backward` and returns the given gradients."""

    @staticmethod
    def forward(
        ctx: paddle.autograd.PyLayerContext,
        on_backward: object,
        gradients: Callable[[], object],
        *tensors: Tensor,
    ) -> list[Tensor]:
        ctx.on_backward, ctx.gradients = on_backward, gradients()
        return [tensor.transpose(list(range(tensor.ndim))) for tensor in tensors]

    @staticmethod
    def backward(ctx: paddle.autograd.PyLayerContext, *gradients: Tensor) -> tuple[Tensor, ...]:
        ctx.on_backward()
        return tuple(ctx.gradients)


def _host_times(calls: Sequence[Callable[[], object]]) -> list[float]:
    """For each call, the time that the host takes to queue it, in us."""

    def once(call: Callable[[], object]) -> float:
        paddle.device.synchronize()
        return timeit(call, number=_QUEUED) / _QUEUED * 1e6

    times = [[once(call) for call in calls] for _ in range(_REPEATS)]
    return [round(median(column), 2) for column in zip(*times, strict=True)]


@paddle.no_grad()
def _decoding_rows(normal: Callable[..., Tensor]) -> list[Row]:
    """The floor is a tiny matmul. Weights are trainable, as in a model."""
    shape = shapes.DECODE[1]
    x, other, tiny = normal(*shape), normal(*shape), normal(8, 8)
    weight, bias, taps = normal(shape[1]), normal(shape[1]), normal(shape[1], shapes.CONV_WIDTH)
    weight.stop_gradient = bias.stop_gradient = taps.stop_gradient = False
    state = normal(*shape, shapes.CONV_WIDTH)
    scan_state, A = normal(*shape, shapes.SCAN_STATES), normal(shape[1], shapes.SCAN_STATES)
    B = normal(shape[0], shapes.SCAN_STATES)
    calls = {
        "rms_norm": partial(paddle_kernels.rms_norm, x, weight),
        "rms_norm, residual": partial(paddle_kernels.rms_norm, x, weight, residual=other),
        "layer_norm": partial(paddle_kernels.layer_norm, x, weight, bias),
        "fused_rms_norm": partial(require("fused_ln").fused_rms_norm, x, weight, 1e-6),
        "causal_conv1d_update": partial(
            paddle_kernels.causal_conv1d_update, x, state, taps, bias, "silu"
        ),
        "selective_state_update": partial(
            paddle_kernels.selective_state_update, scan_state, x, other, A, B, B, weight, other
        ),
    }
    floor, *times = _host_times([partial(paddle.matmul, tiny, tiny), *calls.values()])
    return [
        Row(op, "fwd", shape, "rows", time, floor) for op, time in zip(calls, times, strict=True)
    ]


def rows(family: str) -> Iterator[Row]:
    timer = _Timer()
    normal = timer.normal
    if family == "decode":
        yield from _decoding_rows(normal)
        return
    if family == "norm":
        for op, parameters in (("rms_norm", 1), ("layer_norm", 2)):
            for count, width in shapes.NORM:
                inputs = [normal(count, width), *(normal(width) for _ in range(parameters))]
                yield from timer.rows(op, "rows", getattr(paddle_kernels, op), inputs)
        return
    for batch, channels, length in shapes.CONV if family == "conv" else shapes.SCAN:
        for layout in shapes.LAYOUTS:
            x = normal(batch, channels, length, layout=layout)
            if family == "conv":
                function = partial(paddle_kernels.causal_conv1d_fn, activation="silu")
                inputs = [x, normal(channels, shapes.CONV_WIDTH), normal(channels)]
                yield from timer.rows("causal_conv1d", layout, function, inputs)
                continue
            delta, z = (normal(batch, channels, length, layout=layout) for _ in range(2))
            B, C = (normal(batch, shapes.SCAN_STATES, length, layout=layout) for _ in range(2))
            D, bias = (normal(channels, dtype="float32") for _ in range(2))
            A = -normal(channels, shapes.SCAN_STATES, dtype="float32").exp()
            function = partial(paddle_kernels.selective_scan_fn, delta_softplus=True)
            yield from timer.rows(
                "selective_scan", layout, function, [x, delta, A, B, C, D, z, bias]
            )
