"""For the families that run in Paddle, and their peers in a PyTorch process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import paddle


def from_pytorch(module: str, *flags: str) -> Any:
    """The JSON that a module of this package writes."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "peers.json")
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", path, *flags], check=True)
        return json.loads(path.read_text())


def peak_megabytes(call: Callable[[], object]) -> int:
    """The peak beyond what was held before, and beyond the call's results. Paddle 2.6 cannot reset
    its peak, so a filler first raises the memory in use to it."""
    cuda = paddle.device.cuda
    _filler = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated()], "uint8")
    _results = call()
    return round((cuda.max_memory_allocated() - cuda.memory_allocated()) / 1e6)
