"""Builds extensions in parallel: their kernels first, then each binding in its own process."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import compile_kernel, digest, refresh, with_headers
from .extensions import SOURCE_ROOT, Extension
from .process import BuildError, run
from .toolchain import Toolchain, find_cuda, find_toolchain

_CHILD = Path(__file__).with_name("paddle_extension.py")
# What Paddle's extension machinery passes on to the compiler.
_COMPILER_SETTINGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")


@dataclass(frozen=True)
class Target:
    """The Paddle to build for."""

    description: str
    location: str
    toolchain: Toolchain


def find_target() -> Target:
    try:
        import paddle
    except ImportError as error:
        raise BuildError(
            f"Paddle does not import ({error}). Install paddlepaddle or paddlepaddle-gpu first."
        ) from None
    cuda, devices = None, "CPU"
    if paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm():
        gpus = range(paddle.device.cuda.device_count())
        capabilities = map(paddle.device.cuda.get_device_capability, gpus)
        cuda = find_cuda(10 * major + minor for major, minor in capabilities)
        devices += "".join(f", sm_{sm}" for sm in cuda.architectures)
    description = f"Paddle {paddle.__version__} ({devices})"
    return Target(description, f"{paddle.__file__}@{paddle.version.commit}", find_toolchain(cuda))


def build(
    extensions: Sequence[Extension], target: Target, build_dir: Path, jobs: int
) -> dict[Extension, Path]:
    """Returns each extension's shared library."""
    sources_of = target.toolchain.kernel_sources
    started = time.monotonic()
    pool = ThreadPoolExecutor(jobs)
    try:
        sources = dict.fromkeys(s for e in extensions for s in sources_of(e))
        objects = {s: pool.submit(compile_kernel, s, target.toolchain, build_dir) for s in sources}

        # Queued after every kernel, so waiting for one cannot hold up the pool.
        def link(extension: Extension) -> tuple[Path, bool]:
            kernels = [objects[source].result() for source in sources_of(extension)]
            return _build_binding(extension, kernels, target, build_dir)

        links = {pool.submit(link, extension): extension for extension in extensions}
        libraries: dict[Extension, Path] = {}
        work: list[Future[Any]] = [*objects.values(), *links]
        for finished in as_completed(work):
            finished.result()
            if finished in links:
                extension = links[finished]
                libraries[extension], rebuilt = finished.result()
                outcome = (
                    f"built after {time.monotonic() - started:.0f} s" if rebuilt else "up to date"
                )
                print(f"[{len(libraries)}/{len(links)}] {extension.name}: {outcome}", flush=True)
        return libraries
    finally:
        pool.shutdown(cancel_futures=True)


def _build_binding(
    extension: Extension, kernels: list[Path], target: Target, build_dir: Path
) -> tuple[Path, bool]:
    cuda = target.toolchain.cuda
    request = {
        "sources": list(map(str, extension.binding_sources())),
        "objects": list(map(str, kernels)),
        "include_dirs": [str(SOURCE_ROOT)],
        "defines": [],
        "cuda": cuda is not None,
    }
    # Our kernels are already compiled, and Paddle 3 fails on forms of the list that we accept.
    environment = {k: v for k, v in os.environ.items() if k != "PADDLE_CUDA_ARCH_LIST"}
    environment["MAX_JOBS"] = "1"
    if cuda:
        environment["CUDA_HOME"] = str(cuda.home)
        request["defines"] = ["-DPADDLE_WITH_CUDA", *cuda.defines]
        request["include_dirs"] = list(map(str, [SOURCE_ROOT, *cuda.include_dirs]))
    flags = [environment.get(name) for name in _COMPILER_SETTINGS]
    settings = digest([request, target, sys.version, flags])
    library = build_dir / "extensions" / f"{extension.name}-{settings}.so"

    def make() -> None:
        # A fresh folder each time: Paddle 3 links old objects even after a compile has failed.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            command = [sys.executable, str(_CHILD), json.dumps(request), str(library)]
            run(command, f"building {extension.name}", Path(scratch), environment)

    inputs = [*with_headers(extension.binding_sources()), *kernels, _CHILD]
    return library, refresh(library, inputs, make)
