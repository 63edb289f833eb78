"""The command line of setup_ops.py."""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

from .build import build, find_target
from .extensions import EXTENSIONS, SOURCE_ROOT
from .install import install
from .process import BuildError, locked
from .toolchain import DEFAULT_ARCHITECTURES, default_jobs


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse() -> argparse.Namespace:
    defaults = ";".join(f"{sm / 10}" for sm in DEFAULT_ARCHITECTURES)
    parser = argparse.ArgumentParser(
        description="Builds the operators for the installed Paddle.",
        epilog="GPU architectures come from PADDLE_CUDA_ARCH_LIST, else from the GPUs present, "
        f'else they are "{defaults}".',
    )
    parser.add_argument("command", choices=("install", "build"))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=EXTENSIONS,
        default=list(EXTENSIONS),
        metavar="NAME",
        help=f"from: {', '.join(EXTENSIONS)}",
    )
    parser.add_argument(
        "--jobs",
        type=_positive,
        default=os.environ.get("MAX_JOBS") or default_jobs(),
        help="compilers at once (default: MAX_JOBS, or what cores and memory allow)",
    )
    parser.add_argument("--target", type=Path, help="install here instead of site-packages")
    parser.add_argument("--build-dir", type=Path, default=SOURCE_ROOT / "build")
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    extensions = [extension for name, extension in EXTENSIONS.items() if name in arguments.only]
    build_dir = arguments.build_dir.resolve()
    site = (arguments.target or Path(sysconfig.get_path("platlib"))).resolve()
    try:
        if site == build_dir:
            raise BuildError("--target and --build-dir must be different folders")
        target = find_target()
        print(f"Building for {target.description}, {arguments.jobs} at a time", flush=True)
        with locked(build_dir):
            libraries = build(extensions, target, build_dir, arguments.jobs)
            if arguments.command == "install":
                install(libraries, site, on_path=arguments.target is None)
                print(f"Installed in {site}; every module imports")
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")
