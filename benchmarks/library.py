"""Builds all kernels into one library, with no framework: python -m benchmarks.library FILE"""

import argparse
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paddle_kernels.builder.cache import compile_kernel, digest, refresh
from paddle_kernels.builder.extensions import EXTENSIONS, SOURCE_ROOT
from paddle_kernels.builder.process import locked, run
from paddle_kernels.builder.toolchain import default_jobs, find_cuda, find_toolchain


def build_library(present: Iterable[int] = ()) -> Path:
    """`present` holds the architectures of this machine's GPUs."""
    cuda = find_cuda(present)
    toolchain, build_dir = find_toolchain(cuda), SOURCE_ROOT / "build"
    sources = dict.fromkeys(s for e in EXTENSIONS.values() for s in toolchain.kernel_sources(e))
    with locked(build_dir), ThreadPoolExecutor(default_jobs()) as pool:
        objects = list(pool.map(lambda s: compile_kernel(s, toolchain, build_dir), sources))
        library = build_dir / f"kernels-{digest(objects)}.so"
        command: list[str | Path] = [*cuda.command(), "-shared", *objects, "-o", library]
        refresh(library, objects, lambda: run(command, "linking the kernels"))
    return library


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.library", description=__doc__)
    parser.add_argument("file", type=Path)
    destination = parser.parse_args().file
    shutil.copy(build_library(), destination)
