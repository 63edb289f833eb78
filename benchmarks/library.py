"""Builds the library that the benchmarks call: python -m benchmarks.library FILE"""

import argparse
import shutil
from collections.abc import Iterable
from pathlib import Path

from paddle_kernels.builder.extensions import SOURCE_ROOT
from paddle_kernels.builder.library import write_library
from paddle_kernels.builder.toolchain import default_jobs, find_toolchain


def build_library(present: Iterable[int] = ()) -> Path:
    """`present` holds the architectures of this machine's GPUs."""
    toolchain = find_toolchain(present)
    folder = SOURCE_ROOT / "build"
    return write_library(toolchain, folder / "library", folder, default_jobs())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.library", description=__doc__)
    parser.add_argument("file", type=Path)
    destination = parser.parse_args().file
    shutil.copy(build_library(), destination)
