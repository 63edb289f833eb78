"""The steps that build an extension: its kernels, its bindings, and the link."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .extensions import SOURCE_ROOT, Extension, checksum, digest, least_architecture
from .ninja import Step, make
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

    @property
    def description(self) -> str:
        architectures = self.toolchain.cuda.architectures if self.toolchain.cuda else ()
        devices = ", ".join(["CPU", *(f"sm_{sm}" for sm in architectures)])
        return f"Paddle {self.runtime.paddle} ({devices})"

    def record(self, extension: Extension) -> Record:
        if not (cuda := self.toolchain.cuda):
            return Record(self.runtime, None, [], extension.digest())
        architectures = cuda.serving(extension.least_architecture)
        return Record(self.runtime, cuda.release, architectures, extension.digest(), cuda.left_out)

    @property
    def binding_settings(self) -> list[object]:
        flags = [os.environ.get(name) for name in _COMPILER_SETTINGS]
        return [self.runtime, self.location, self.toolchain.cxx_version, flags, checksum(_CHILD)]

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
    location, runtime = Path(import_paddle().__file__).resolve(), Runtime.current()
    cuda = find_cuda(gpu_architectures()) if runtime.cuda else None
    return Target(runtime, location, find_toolchain(cuda))


def build(
    extensions: Sequence[Extension],
    target: Target,
    build_dir: Path,
    lock: int,
    jobs: int,
    progress: Callable[[str], None],
) -> dict[Extension, Path]:
    """Returns each extension's shared library, which has its record beside it."""
    records = {extension: target.record(extension) for extension in extensions}
    links = {e: link_step(e, target, build_dir) for e in extensions}
    sources = {file for extension in extensions for file in extension.files()}
    make(list(links.values()), sources, build_dir, lock, jobs, progress)
    libraries = {extension: build_dir / step.product for extension, step in links.items()}
    for extension, library in libraries.items():
        records[extension].write(library)
    return libraries


def kernel_steps(extension: Extension, toolchain: Toolchain, build_dir: Path) -> list[Step]:
    steps, launcher = [], ["ccache"] if shutil.which("ccache") else []
    for source, command in toolchain.commands(extension).items():
        product = f"objects/{source.stem}-{digest(command, toolchain.version(source), CUTLASS)}.o"
        if source.suffix == ".cu" and least_architecture(source) >= 80:
            command += [f"-I{provide(CUTLASS, 'cutlass_library/source/include', build_dir)}"]
        command = [*launcher, *command, "-MMD", "-MF", f"{product}.d", "-o", product]
        seconds = 10 * sum("code=sm_" in word for word in command) or 5
        steps.append(
            Step(product, command, f"compiling {source.relative_to(SOURCE_ROOT)}", seconds)
        )
    return steps


def link_step(extension: Extension, target: Target, build_dir: Path) -> Step:
    cuda = target.toolchain.cuda
    shared: dict[str, Any] = {"include_dirs": [SOURCE_ROOT], "library_dirs": [], "cuda": None}
    if cuda:
        shared["include_dirs"] += cuda.include_dirs
        shared |= {"library_dirs": cuda.library_dirs, "cuda": cuda.home}

    def step(name: str, description: str, seconds: int, inputs: list[Step], **request: Any) -> Step:
        request |= shared | {"objects": [other.product for other in inputs]}
        product = "objects/" + name.replace(".", f"-{digest(request, target.binding_settings)}.")
        command = [sys.executable, str(_CHILD), json.dumps(request, default=str), product]
        return Step(product, command, description, seconds, inputs)

    inputs = kernel_steps(extension, target.toolchain, build_dir)
    for source in extension.binding_sources():
        description = f"compiling {source.relative_to(SOURCE_ROOT)}"
        inputs.append(step(f"{source.stem}.o", description, 25, [], source=source, defines=[]))
    # The bindings learn the architecture from this source, so that they serve every build.
    source = SOURCE_ROOT / "common/binding/architecture.cc"
    defines = [f"-DPK_NEWEST_SM={cuda.serving(extension.least_architecture)[-1] if cuda else 0}"]
    name = extension.name
    return step(f"{name}.so", f"linking {name}", 3, inputs, source=source, defines=defines)
