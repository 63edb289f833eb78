"""The steps that build an extension: its kernels, its bindings, and the link."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .extensions import SOURCE_ROOT, Extension, checksum, digest, least_architecture
from .ninja import Step, made
from .process import BuildError, tell
from .record import Record, Runtime
from .toolchain import Toolchain, find_cuda, find_toolchain
from .tools import CUTLASS, provide

_CHILD = Path(__file__).with_name("paddle_extension.py")
# What Paddle's extension machinery passes on to the compiler.
_COMPILER_SETTINGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")


@dataclass(frozen=True)
class Target:
    """The Paddle to build for."""

    runtime: Runtime
    location: Path
    toolchain: Toolchain

    def record(self, extension: Extension) -> Record:
        if not (cuda := self.toolchain.cuda):
            return Record(self.runtime, None, [], extension.digest())
        architectures = cuda.serving(extension.least_architecture)
        return Record(self.runtime, cuda.release, architectures, extension.digest(), cuda.left_out)

    @property
    def binding_settings(self) -> list[object]:
        flags = [os.environ.get(name) for name in _COMPILER_SETTINGS]
        return [self.runtime, self.location, self.toolchain.cxx_version, flags, checksum(_CHILD)]

    def warnings(self, extensions: Sequence[Extension]) -> list[str]:
        warnings, cuda = self.toolchain.warnings(extensions), self.toolchain.cuda
        if cuda and cuda.release.split(".")[0] != str(self.runtime.cuda).split(".")[0]:
            warnings.append(
                f"the toolkit is CUDA {cuda.release}, but Paddle was built with "
                f"{self.runtime.cuda}; the driver must support both. CUDA_HOME selects another"
            )
        return warnings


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
    location, runtime = Path(import_paddle().__file__).resolve(), Runtime.current()
    cuda = find_cuda(gpu_architectures()) if runtime.cuda else None
    return Target(runtime, location, find_toolchain(cuda))


@contextmanager
def built(
    extensions: Sequence[Extension], target: Target, build_dir: Path, jobs: int
) -> Iterator[dict[Extension, Path]]:
    """Each extension's library, with its record beside it, unchanged until the context ends."""
    records = [target.record(extension) for extension in extensions]
    devices = ", ".join(["CPU", *(f"sm_{sm}" for sm in records[0].architectures)])
    tell(f"Building for Paddle {target.runtime.paddle} ({devices}), {jobs} at a time")
    links = [link_step(extension, target, build_dir) for extension in extensions]
    with made(links, target.warnings(extensions), build_dir, jobs):
        for record, link in zip(records, links, strict=True):
            record.write(build_dir / link.product)
        yield {e: build_dir / link.product for e, link in zip(extensions, links, strict=True)}


def kernel_steps(extension: Extension, toolchain: Toolchain, build_dir: Path) -> Iterator[Step]:
    launcher = ["ccache"] if shutil.which("ccache") else []
    for source, command in toolchain.commands(extension).items():
        nvcc = toolchain.cuda and source.suffix == ".cu" and (toolchain.cuda.version, CUTLASS)
        product = f"{source.stem}-{digest(command, toolchain.cxx_version, nvcc)}.o"
        if nvcc and least_architecture(source) >= 80:
            command += [f"-I{provide(CUTLASS, 'cutlass_library/source/include', build_dir)}"]
        command = [*launcher, *command, "-MMD", "-MF", f"{product}.d", "-o", product]
        seconds = 12 * sum("code=sm_" in word for word in command) or 5
        yield Step(product, command, f"compiling {source.relative_to(SOURCE_ROOT)}", seconds)


def link_step(extension: Extension, target: Target, build_dir: Path) -> Step:
    def by_paddle(name: str, source: Path, *defines: str, inputs: Sequence[Step] = ()) -> Step:
        request: dict[str, Any] = {"source": source, "defines": defines, "include": [SOURCE_ROOT]}
        request["objects"] = [step.product for step in inputs]
        if cuda := target.toolchain.cuda:
            request |= {"cuda": cuda.home, "lib": cuda.library_dirs}
            request["include"] += cuda.include_dirs
        product = name.replace(".", f"-{digest(request, target.binding_settings)}.")
        command = [sys.executable, str(_CHILD), json.dumps(request, default=str), product]
        if inputs:
            return Step(product, command, f"linking {extension.name}", 3, inputs)
        return Step(product, command, f"compiling {source.relative_to(SOURCE_ROOT)}", 20)

    inputs = [*kernel_steps(extension, target.toolchain, build_dir)]
    inputs += [by_paddle(f"{source.stem}.o", source) for source in extension.binding_sources()]
    # The bindings learn the architecture from this source, so that they serve every build.
    source = SOURCE_ROOT / "common/binding/architecture.cc"
    newest = max(target.record(extension).architectures, default=0)
    return by_paddle(f"{extension.name}.so", source, f"-DPK_NEWEST_SM={newest}", inputs=inputs)
