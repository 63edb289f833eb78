"""The command line of setup_ops.py."""

import argparse
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from .archives import write_sdist, write_wheel
from .build import built, find_target
from .extensions import EXTENSIONS, SOURCE_ROOT
from .install import install, outdated
from .layout import Libraries, copy_file
from .library import build_library, standalone_header
from .process import BuildError, tell
from .toolchain import DEFAULT_ARCHITECTURES, default_jobs, find_cuda, find_toolchain

_COMMANDS = {
    "install": "compile and install",
    "build": "only compile",
    "bdist_wheel": "make a wheel",
    "sdist": "make a source distribution",
    "library": "make a C library and its header, which need no Paddle",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    defaults = ";".join(f"{sm / 10}" for sm in DEFAULT_ARCHITECTURES)
    parser = argparse.ArgumentParser(
        description="Builds the operators for the installed Paddle.",
        epilog="GPU architectures come from PADDLE_CUDA_ARCH_LIST, else from the GPUs present, "
        f'else they are "{defaults}".',
    )
    parser.add_argument(
        "command", choices=_COMMANDS, help="; ".join(f"{k}: {v}" for k, v in _COMMANDS.items())
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=EXTENSIONS,
        default=os.environ.get("PADDLE_KERNELS_ONLY", "").split() or list(EXTENSIONS),
        metavar="NAME",
        help=f"from: {', '.join(EXTENSIONS)} (default: PADDLE_KERNELS_ONLY, or all)",
    )
    parser.add_argument(
        "--jit",
        action="store_true",
        default=os.environ.get("PADDLE_KERNELS_JIT") == "1",
        help="compile nothing now, and each extension on first use (or PADDLE_KERNELS_JIT=1)",
    )
    parser.add_argument(
        "--jobs",
        type=_positive,
        default=os.environ.get("MAX_JOBS") or default_jobs(),
        help="compilers at once (default: MAX_JOBS, or what cores and memory allow)",
    )
    parser.add_argument("--target", type=Path, help="install here instead of site-packages")
    parser.add_argument("--build-dir", type=Path, default=SOURCE_ROOT / "build")
    parser.add_argument(
        "--dist-dir", type=Path, default=Path("dist"), help="for the wheel, sdist or library"
    )
    parser.add_argument("--cpu-only", action="store_true", help="leave CUDA out of the library")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.only) - set(EXTENSIONS):
        parser.error(f"PADDLE_KERNELS_ONLY: {min(unknown)} is not among {', '.join(EXTENSIONS)}")
    if arguments.cpu_only and arguments.command != "library":
        parser.error("--cpu-only is for the library; the extensions follow the installed Paddle")
    arguments.build_dir = arguments.build_dir.resolve()
    return arguments


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


def compile_extensions(arguments: argparse.Namespace) -> AbstractContextManager[Libraries]:
    extensions = [extension for name, extension in EXTENSIONS.items() if name in arguments.only]
    if arguments.jit:
        return nullcontext(dict.fromkeys(extensions))
    return built(extensions, find_target(), arguments.build_dir, arguments.jobs)


def _install(arguments: argparse.Namespace) -> None:
    site = (arguments.target or Path(sysconfig.get_path("platlib"))).resolve()
    if site == arguments.build_dir:
        raise BuildError("--target and --build-dir must be different folders")
    if also := [name for name in outdated(site) if name not in arguments.only]:
        print(f"Also replacing {', '.join(also)}, damaged or built from other sources")
        arguments.only += also
    with compile_extensions(arguments) as libraries:
        install(libraries, site, arguments.build_dir, on_path=arguments.target is None)
    state = "each extension compiles on first use" if arguments.jit else "every module imports"
    print(f"Installed in {site}; {state}")


def _library(arguments: argparse.Namespace) -> None:
    toolchain = find_toolchain(None if arguments.cpu_only else find_cuda([]))
    for warning in toolchain.warnings(EXTENSIONS.values()):
        tell(f"warning: {warning}")
    product = build_library(toolchain, arguments.build_dir, arguments.jobs)
    library, header = (arguments.dist_dir / n for n in ("libpaddle_kernels.so", "paddle_kernels.h"))
    copy_file(product, library)
    header.write_text(standalone_header(), "utf-8")
    print(f"Wrote {library} and {header}")


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse(words)
    with reporting_errors():
        if arguments.command == "install":
            _install(arguments)
        elif arguments.command == "library":
            _library(arguments)
        elif arguments.command == "sdist":
            print(f"Wrote {write_sdist(arguments.dist_dir, arguments.build_dir)}")
        else:
            with compile_extensions(arguments) as libraries:
                if arguments.command == "bdist_wheel":
                    print(
                        f"Wrote {write_wheel(libraries, arguments.dist_dir, arguments.build_dir)}"
                    )
