"""The command line of setup_ops.py."""

import argparse
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from .archives import write_sdist, write_wheel
from .build import built, paddles_toolchain
from .extensions import EXTENSIONS, SOURCE_ROOT
from .install import install, outdated
from .library import write_library
from .process import BuildError
from .toolchain import DEFAULT_ARCHITECTURES, default_jobs, find_toolchain

_COMMANDS = {
    "install": "compile and install",
    "build": "only compile",
    "bdist_wheel": "make a wheel",
    "sdist": "make a source distribution",
    "library": "make a C library and its header, which need no Paddle",
}


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    defaults = ";".join(f"{sm / 10}" for sm in DEFAULT_ARCHITECTURES)
    parser = argparse.ArgumentParser(
        description="Builds the operators for the installed Paddle.",
        epilog="GPU architectures come from PADDLE_CUDA_ARCH_LIST, else from the GPUs present, "
        f'else they are "{defaults}".',
    )
    add, names, setting = parser.add_argument, ", ".join(EXTENSIONS), os.environ.get
    add("command", choices=_COMMANDS, help="; ".join(f"{k}: {v}" for k, v in _COMMANDS.items()))
    add("--only", nargs="+", metavar="NAME", help=f"of {names} (default: PADDLE_KERNELS_ONLY, all)")
    add("--jit", action="store_true", help="compile on first use (or PADDLE_KERNELS_JIT=1)")
    add("--jobs", type=int, help="compilers at once (default: MAX_JOBS, or by cores and memory)")
    add("--target", type=Path, help="install here instead of site-packages")
    add("--build-dir", type=lambda text: Path(text).resolve(), default=SOURCE_ROOT / "build")
    add("--dist-dir", type=Path, default=Path("dist"), help="for the wheel, sdist or library")
    add("--cpu-only", action="store_true", help="leave CUDA out of the library")
    parser.set_defaults(
        only=setting("PADDLE_KERNELS_ONLY", "").split() or list(EXTENSIONS),
        jit=setting("PADDLE_KERNELS_JIT") == "1",
        jobs=setting("MAX_JOBS") or default_jobs(),
    )
    arguments = parser.parse_args(words)
    if unknown := set(arguments.only) - set(EXTENSIONS):
        parser.error(f"--only or PADDLE_KERNELS_ONLY: {min(unknown)} is not among {names}")
    if arguments.jobs < 1:
        parser.error(f"--jobs or MAX_JOBS must be a positive integer, got {arguments.jobs}")
    if arguments.cpu_only and arguments.command != "library":
        parser.error("--cpu-only is for the library; the extensions follow the installed Paddle")
    return arguments


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


def _perform(arguments: argparse.Namespace, editable: bool) -> Path:
    command, build_dir, dist_dir = arguments.command, arguments.build_dir, arguments.dist_dir
    if command == "sdist":
        return write_sdist(dist_dir, build_dir)
    if command == "library":
        toolchain = find_toolchain(None if arguments.cpu_only else [])
        return write_library(toolchain, dist_dir, build_dir, arguments.jobs)
    site = (arguments.target or Path(sysconfig.get_path("platlib"))).resolve()
    if site == build_dir:
        raise BuildError("--target and --build-dir must be different folders")
    if command == "install" and (also := sorted({*outdated(site)} - {*arguments.only})):
        print(f"Also replacing {', '.join(also)}, damaged or built from other sources")
        arguments.only += also
    extensions = [extension for name, extension in EXTENSIONS.items() if name in arguments.only]
    with (
        nullcontext(dict.fromkeys(extensions))
        if arguments.jit
        else built(extensions, paddles_toolchain(), build_dir, arguments.jobs)
    ) as libraries:
        if command == "bdist_wheel":
            return write_wheel(libraries, dist_dir, build_dir, editable)
        if command == "install":
            install(libraries, site, build_dir, on_path=arguments.target is None)
    return site if command == "install" else build_dir


def main(words: Sequence[str] | None = None, editable: bool = False) -> Path:
    arguments = parse(words)
    with reporting_errors():
        result = _perform(arguments, editable)
    done = "Installed in" if arguments.command == "install" else "Wrote"
    print(done, result, *["(each extension compiles on first use)"] * arguments.jit)
    return result
