"""Makes tensors of any dtype and layout, and compares an operator with its float64 reference."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
GPU_KERNELS = ["gpu", "gpu80", "gpu86"] if HAS_GPU else []  # Those of attention.
DTYPES = ["float32", "float16", "bfloat16"]
LAYOUTS = ["first", "last"]
EACH_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)

# Each element may be off by this much times (its size + the tensor's typical size). For the half
# types that is two roundings; for fp32 it leaves room for sums of a few thousand terms.
TOLERANCE = {"float32": 2e-5, "complex64": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}


def dtype_name(tensor):
    return next(n for n in [*TOLERANCE, "float64"] if tensor.dtype == getattr(paddle, n))


def _stored(values, dtype):
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # Paddle's bfloat16.


def _widened(stored):
    if stored.dtype == np.uint16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype({"f": np.float64, "c": np.complex128}.get(stored.dtype.kind, stored.dtype))


def to_numpy(tensor):
    return _widened(tensor.numpy()) if 0 not in tensor.shape else np.zeros(tensor.shape)


@dataclass
class Input:
    """Values, rounded to `dtype`, and how they lie in memory.

    first: dense. last: the last two axes swapped. Either may be followed by "+offset" (a slice of
    a larger tensor, off alignment), "+half" (the first half of one), "+gaps" (every other one),
    "+reversed" or "+upended" (the last or first axis backwards), or "+broadcast" (the first axis
    has stride 0).
    """

    values: np.ndarray
    dtype: str = "float32"
    layout: str = "first"
    frozen: bool = False
    role: object = None  # These two are those of a case's operand.
    optional: bool = False

    def __post_init__(self):
        self.values = _widened(_stored(self.values, self.dtype))

    def tensor(self):
        stored, swapped = _stored(self.values, self.dtype), self.layout.startswith("last")
        stored = stored.swapaxes(-1, -2) if swapped else stored
        size, variant = stored.shape[-1] if stored.ndim else 0, self.layout.partition("+")[2]
        windows = {"offset": slice(1, size + 1), "half": slice(size), "gaps": slice(0, 2 * size, 2)}
        backwards = {"reversed": np.s_[..., ::-1], "upended": np.s_[::-1]}.get(variant)
        window = windows.get(variant) if stored.size else None
        if window:
            # NaN around the values shows any read that strays.
            width = 2 * size if variant == "half" else window.stop + 2
            filler = np.nan if self.values.dtype.kind in "fc" else 99
            padded = _stored(np.full([*stored.shape[:-1], width], filler), self.dtype)
            padded[..., window] = stored
            tensor = paddle.to_tensor(padded)[..., window]
        elif backwards and stored.size:
            tensor = paddle.to_tensor(stored[backwards].copy())[backwards]
        else:
            tensor = paddle.to_tensor(stored.copy())
        if variant == "broadcast" and stored.size:
            tensor = tensor.as_strided(tensor.shape, [0, *tensor.strides[1:]])
        if swapped:
            tensor = tensor.transpose([*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2])
        return self._leaf(tensor)

    def exact(self):
        return self._leaf(paddle.to_tensor(self.values.copy()))

    def _leaf(self, tensor):
        tensor.stop_gradient = self.frozen or self.values.dtype.kind in "iub"
        return tensor


def tensors(inputs):
    return {k: v.tensor() if isinstance(v, Input) else v for k, v in inputs.items()}


def exact_tensors(inputs):
    return {k: v.exact() if isinstance(v, Input) else v for k, v in inputs.items()}


@contextmanager
def on_cpu():
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)


def without_equal_infinities(actual, expected):
    """Both with zeros where they agree on -inf, which is the log-sum-exp of no key."""
    agreed = (actual == expected) & (expected == -np.inf)
    return np.where(agreed, 0, actual), np.where(agreed, 0, expected)


def assert_close(actual, expected, name="", tolerance=None):
    tolerance = tolerance or TOLERANCE[dtype_name(actual)]
    # Below 2^-14 fp16 is spaced evenly, by 2^-24.
    floor = 2.0**-24 if actual.dtype == paddle.float16 else 0
    actual = to_numpy(actual)
    expected = to_numpy(expected) if isinstance(expected, paddle.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape, name
    if expected.size == 0:
        return
    actual, expected = without_equal_infinities(actual, expected)
    assert np.isfinite(expected).all(), f"{name}: the expected value is not finite"
    typical = np.sqrt(np.mean(np.abs(expected) ** 2))
    allowed = tolerance * (np.abs(expected) + typical) + floor
    wrong = np.argwhere(~(np.abs(actual - expected) <= allowed))
    assert len(wrong) == 0, (
        f"{name}: {len(wrong)} of {expected.size} differ, first at {wrong[0].tolist()}: "
        f"{actual[tuple(wrong[0])]} for {expected[tuple(wrong[0])]} (typical size {typical:.3g})"
    )


def assert_equal(actual, expected, name=""):
    assert actual.shape == expected.shape, name
    assert np.array_equal(to_numpy(actual), to_numpy(expected)), name


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def trainable(arguments):
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, paddle.Tensor) and not value.stop_gradient
    }


def random_like(tensor, rng):
    values = rng.standard_normal(tensor.shape)
    if tensor.is_complex():
        values = values + 1j * rng.standard_normal(tensor.shape)
    return Input(values, dtype_name(tensor), frozen=True)


def gradients(outputs, arguments, cotangents, **options):
    leaves = trainable(arguments)
    if not leaves:
        return {}
    results = paddle.grad(outputs, [*leaves.values()], cotangents, **options)
    return dict(zip(leaves, results, strict=True))


def check(function, reference, inputs, rng, tolerance=None):
    """Compares the outputs and every gradient, and that no input changes. Returns the outputs."""
    arguments = tensors(inputs)
    outputs = as_list(function(**arguments))
    cotangents = [random_like(output, rng) for output in outputs]
    given = [cotangent.tensor() for cotangent in cotangents]
    actual = gradients(outputs, arguments, given)
    with on_cpu():
        exact = exact_tensors(inputs)
        exact_outputs = as_list(reference(**exact))
        expected = gradients(exact_outputs, exact, [c.exact() for c in cotangents])
    for index, pair in enumerate(zip(outputs, exact_outputs, strict=True)):
        assert_close(*pair, f"output {index}", tolerance)
    for name, gradient in actual.items():
        assert gradient.dtype == arguments[name].dtype, name
        assert_close(gradient, expected[name], f"gradient of {name}", tolerance)
    for name, value in inputs.items():
        if isinstance(value, Input):
            assert np.array_equal(to_numpy(arguments[name]), value.values), f"{name} changed"
    return outputs


def check_in_place(function, reference, inputs, state):
    """Compares an update's output, and returns the argument `state` as each of the two left it."""
    arguments = tensors(inputs)
    out = function(**arguments)
    with on_cpu():
        exact = exact_tensors(inputs)
        expected = reference(**exact)
    assert out.dtype == arguments["x"].dtype
    assert_close(out, expected, "out")
    return arguments[state], exact[state]


def paddle_can(operation):
    """Whether this build of Paddle has the kernels for something of its own."""
    try:
        operation()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def _memory_statistics():
    core = paddle.base.core
    if paddle.get_device() == "cpu":
        return core.host_memory_stat_current_value, core.host_memory_stat_peak_value
    return core.device_memory_stat_current_value, core.device_memory_stat_peak_value


def held_bytes():
    return _memory_statistics()[0]("Allocated", 0)


@contextmanager
def peak_bytes():
    """Afterwards `value` is the most that was allocated at once within the context."""
    peak, result = _memory_statistics()[1], SimpleNamespace()
    # Either could free an earlier test's tensors meanwhile: paddle.grad keeps a graph that raised.
    with paddle.set_grad_enabled(True):
        leaf = paddle.to_tensor([1.0], stop_gradient=False)
        paddle.grad(leaf * 2, leaf)
    gc.collect()
    # The peak cannot be reset on Paddle 2.6, and follows only a thread that passes its own peak.
    ballast, earlier = [], peak("Allocated", 0)
    while peak("Allocated", 0) == earlier:
        size = earlier - held_bytes() if not ballast else 0
        ballast.append(paddle.empty([max(size, 0) + (1024 << len(ballast))], "uint8"))
    before = held_bytes()
    yield result
    result.value = peak("Allocated", 0) - before
    del ballast
