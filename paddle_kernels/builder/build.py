"""Builds extensions in parallel: their kernels first, then each binding in its own process."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import compile_kernel, digest, refresh, sources_digest, with_headers
from .extensions import SOURCE_ROOT, Extension
from .process import BuildError, run, tell
from .record import Record, Runtime
from .toolchain import Toolchain, find_cuda, find_toolchain

_CHILD = Path(__file__).with_name("paddle_extension.py")
# What Paddle's extension machinery passes on to the compiler.
_COMPILER_SETTINGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")


@dataclass(frozen=True)
class Target:
    """The Paddle to build for."""

    runtime: Runtime
    location: str
    toolchain: Toolchain

    @property
    def description(self) -> str:
        architectures = self.toolchain.cuda.architectures if self.toolchain.cuda else ()
        devices = ", ".join(["CPU", *(f"sm_{sm}" for sm in architectures)])
        return f"Paddle {self.runtime.paddle} ({devices})"

    def record(self, extension: Extension) -> Record:
        cuda = self.toolchain.serving(extension).cuda
        toolkit, architectures = (cuda.release, [*cuda.architectures]) if cuda else (None, [])
        return Record(self.runtime, toolkit, architectures, sources_digest(extension))

    def settings(self, extension: Extension) -> list[object]:
        """All but the sources that decides what an extension compiles to."""
        toolchain = self.toolchain.serving(extension)
        commands = [toolchain.command(source) for source in toolchain.kernel_sources(extension)]
        flags = [os.environ.get(name) for name in _COMPILER_SETTINGS]
        return [self.runtime, self.location, toolchain, commands, flags, _CHILD.read_bytes()]

    def warnings(self, extensions: Iterable[Extension]) -> list[str]:
        warnings, cuda = self.toolchain.warnings(extensions), self.toolchain.cuda
        if cuda and cuda.release.split(".")[0] != str(self.runtime.cuda).split(".")[0]:
            warnings.append(
                f"the toolkit is CUDA {cuda.release}, but Paddle was built with "
                f"{self.runtime.cuda}; the driver must support both. CUDA_HOME selects another"
            )
        return warnings

    def warn(self, extensions: Iterable[Extension]) -> None:
        for warning in self.warnings(extensions):
            tell(f"warning: {warning}")


def import_paddle() -> Any:
    try:
        import paddle
    except ImportError as error:
        raise BuildError(
            f"Paddle does not import ({error}). Install paddlepaddle or paddlepaddle-gpu first."
        ) from None
    return paddle


def gpu_architectures() -> list[int]:
    cuda = import_paddle().device.cuda
    capabilities = map(cuda.get_device_capability, range(cuda.device_count()))
    return [10 * major + minor for major, minor in capabilities]


def find_target() -> Target:
    location, runtime = import_paddle().__file__, Runtime.current()
    cuda = find_cuda(gpu_architectures()) if runtime.cuda else None
    return Target(runtime, location, find_toolchain(cuda))


def build(
    extensions: Sequence[Extension],
    target: Target,
    build_dir: Path,
    jobs: int,
    progress: Callable[[str], None],
) -> dict[Extension, Path]:
    """Returns each extension's shared library, which has its record beside it."""
    sources_of = target.toolchain.kernel_sources
    started = time.monotonic()
    pool = ThreadPoolExecutor(jobs)
    try:
        sources = target.toolchain.compilations(extensions).items()
        objects = {s: pool.submit(compile_kernel, s, tools, build_dir) for s, tools in sources}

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
                progress(f"[{len(libraries)}/{len(links)}] {extension.name}: {outcome}")
        return libraries
    finally:
        pool.shutdown(cancel_futures=True)


def _build_binding(
    extension: Extension, kernels: list[Path], target: Target, build_dir: Path
) -> tuple[Path, bool]:
    cuda = target.toolchain.serving(extension).cuda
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
    settings = digest([request, target.settings(extension)])
    library = build_dir / "extensions" / f"{extension.name}-{settings}.so"

    def make() -> None:
        # A fresh folder each time: Paddle 3 links old objects even after a compile has failed.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            command = [sys.executable, str(_CHILD), json.dumps(request), str(library)]
            run(command, f"building {extension.name}", Path(scratch), environment)

    rebuilt = refresh(library, [*with_headers(extension.binding_sources()), *kernels], make)
    target.record(extension).write(library)
    return library, rebuilt
