import os
import zlib
from contextlib import ExitStack

import numpy as np
import paddle
import pytest

from benchmarks.expert_corrections import corrected_paddle
from tests.checkout import Checkout, environment_without_us
from tests.model_checks import calls, ids  # noqa: F401
from tests.support import GPU_KERNELS, HAS_GPU

# Or Paddle's fp32 matmuls around our kernels would round their inputs to 10 bits.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if Paddle sees no GPU")
    parser.addoption(
        "--random-seconds",
        type=float,
        default=0,
        help="how long each test of test_random.py goes on drawing problems",
    )


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: Paddle sees no GPU")


@pytest.fixture(autouse=True)
def default_device():
    """No test inherits the device of the one before."""
    paddle.set_device("cpu")


@pytest.fixture(autouse=True)
def corrections(request):
    """For a model with experts, whose own code fails on Paddle 3. `close` ends them early."""
    with ExitStack() as stack:
        if "+experts" in request.node.name:
            stack.enter_context(corrected_paddle())
        yield stack


@pytest.fixture
def deterministic():
    """Attention's dq is then bit-identical from run to run too."""
    flags = {"FLAGS_cudnn_deterministic": True} if HAS_GPU else {}
    before = paddle.get_flags(list(flags))
    paddle.set_flags(flags)
    yield
    paddle.set_flags(before)


@pytest.fixture(params=["cpu", "gpu"] if HAS_GPU else ["cpu"])
def device(request):
    paddle.set_device(request.param)
    return request.param


@pytest.fixture(params=["cpu", *GPU_KERNELS])
def kernel(request, monkeypatch):
    """Each device, and on the GPU also attention's kernels for sm_80 and sm_86."""
    paddle.set_device(request.param[:3])
    if request.param[3:]:
        monkeypatch.setenv("PADDLE_KERNELS_ATTENTION_SM", request.param[3:])
    return request.param


@pytest.fixture(params=["cpu", *GPU_KERNELS[:2]])
def product_kernel(request, monkeypatch):
    """Each device, and on the GPU also the matrix products of cards before Hopper."""
    paddle.set_device(request.param[:3])
    if request.param[3:]:
        monkeypatch.setenv("PADDLE_KERNELS_GEMM_SM", request.param[3:])
    return request.param


@pytest.fixture
def precise(kernel):
    """The most precise dtype that the kernel takes."""
    return "float32" if kernel == "cpu" else "float16"


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    paddle.set_device("gpu")


@pytest.fixture
def cpu():
    paddle.set_device("cpu")


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def environment(tmp_path):
    return environment_without_us(tmp_path / "environment")


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
