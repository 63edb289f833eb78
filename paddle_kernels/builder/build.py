"""The steps that build an extension: its kernels, its bindings, and the link."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .extensions import SOURCE_ROOT, Extension, checksum, digest, least_architecture
from .ninja import Step, made
from .process import BuildError, tell
from .record import Record, Runtime
from .toolchain import Toolchain, find_toolchain
from .tools import CUTLASS, provide

_CHILD = Path(__file__).with_name("paddle_extension.py")
# What Paddle's extension machinery passes on to the compiler.
_COMPILER_SETTINGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS")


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


def paddles_toolchain() -> Toolchain:
    import_paddle()
    return find_toolchain(gpu_architectures() if Runtime.current().cuda else None)


def record_for(extension: Extension, toolchain: Toolchain) -> Record:
    toolkit = str(toolchain.release) if toolchain.release else None
    architectures = toolchain.serving(extension.least_architecture)
    return Record(
        Runtime.current(), toolkit, architectures, extension.digest(), toolchain.left_out()
    )


def binding_settings(toolchain: Toolchain) -> list[object]:
    location, flags = Path(import_paddle().__file__).resolve(), map(os.getenv, _COMPILER_SETTINGS)
    return [Runtime.current(), location, toolchain.versions, *flags, checksum(_CHILD)]


@contextmanager
def built(
    extensions: Sequence[Extension], toolchain: Toolchain, build_dir: Path, jobs: int
) -> Iterator[dict[Extension, Path]]:
    """Each extension's library, with its record beside it, unchanged until the context ends."""
    runtime, records = Runtime.current(), {e: record_for(e, toolchain) for e in extensions}
    devices = ", ".join(["CPU", *(f"sm_{sm}" for sm in toolchain.architectures)])
    tell(f"Building for Paddle {runtime.paddle} ({devices}), {jobs} at a time")
    links = {extension: link_step(extension, toolchain, build_dir) for extension in extensions}
    with made(links.values(), toolchain.warnings(extensions, runtime.cuda), build_dir, jobs):
        yield {e: records[e].write(build_dir / link.product) for e, link in links.items()}


def kernel_steps(extension: Extension, toolchain: Toolchain, build_dir: Path) -> Iterator[Step]:
    launcher = ["ccache"] if shutil.which("ccache") else []
    for source, command in toolchain.commands(extension):
        product = f"{source.stem}-{digest(command, toolchain.versions, CUTLASS)}.o"
        if source.suffix == ".cu" and least_architecture(source) >= 80:
            command += [f"-I{provide(CUTLASS, 'cutlass_library/source/include', build_dir)}"]
        command = [*launcher, *command, "-MMD", "-MF", f"{product}.d", "-o", product]
        seconds = 12 * sum("code=sm_" in word for word in command) or 5
        yield Step(product, command, f"compiling {source.relative_to(SOURCE_ROOT)}", seconds)


def link_step(extension: Extension, toolchain: Toolchain, build_dir: Path) -> Step:
    def by_paddle(name: str, source: Path, *defines: str, inputs: Sequence[Step] = ()) -> Step:
        request = {"root": SOURCE_ROOT, "source": source, "defines": defines, **toolchain.folders}
        request["objects"] = [step.product for step in inputs]
        product = name.replace(".", f"-{digest(request, binding_settings(toolchain))}.")
        command = [sys.executable, str(_CHILD), json.dumps(request, default=str), product]
        if inputs:
            return Step(product, command, f"linking {extension.name}", 3, inputs)
        return Step(product, command, f"compiling {source.relative_to(SOURCE_ROOT)}", 20)

    inputs = [*kernel_steps(extension, toolchain, build_dir)]
    inputs += [by_paddle(f"{source.stem}.o", source) for source in extension.binding_sources()]
    # The bindings learn the architecture from this source, so that they serve every build.
    source = SOURCE_ROOT / "common/binding/architecture.cc"
    newest = max(toolchain.serving(extension.least_architecture), default=0)
    return by_paddle(f"{extension.name}.so", source, f"-DPK_NEWEST_SM={newest}", inputs=inputs)
