"""python -m paddle_kernels: describes, checks or rebuilds an install."""

import argparse
import json
import os
import sys
from pathlib import Path

from ._runtime.loading import installed_folder
from .builder import cli
from .builder.build import import_paddle
from .builder.extensions import EXTENSIONS
from .builder.jit import cache_dir
from .builder.process import BuildError
from .builder.record import LIBRARY
from .diagnosis import report


def _check(device: str | None) -> None:
    # Or the fp32 matmuls around our kernels would round their inputs to 10 bits, and fail.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    paddle = import_paddle()
    try:
        paddle.set_device(device or paddle.get_device())
    except ValueError as error:
        raise BuildError(f"--device {device}: {error}") from None
    from .diagnosis.check import check

    if not check(paddle.get_device(), report.gather()["extensions"]):
        sys.exit(1)


def _rebuild() -> None:
    sites: dict[Path, list[str]] = {}
    for name, extension in EXTENSIONS.items():
        if (folder := installed_folder(name)) and (folder / LIBRARY).exists():
            sites.setdefault(folder.parents[len(extension.place.parts) - 1], []).append(name)
    if not sites:
        print("No extension was compiled at install time, so none needs rebuilding")
    for site, names in sites.items():
        places = ["--target", str(site), "--build-dir", str(cache_dir() / "build")]
        cli.main(["install", *places, "--only", *names])


def main() -> None:
    parser = argparse.ArgumentParser("python -m paddle_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("report", help="list the toolchain and the extensions").add_argument(
        "--json", action="store_true"
    )
    commands.add_parser("check", help="compare every operator with its reference").add_argument(
        "--device", help="such as cpu or gpu:1 (default: Paddle's)"
    )
    commands.add_parser("rebuild", help="compile the installed extensions for the current Paddle")
    arguments = parser.parse_args()
    with cli.reporting_errors():
        if arguments.command == "check":
            _check(arguments.device)
        elif arguments.command == "rebuild":
            _rebuild()
        elif arguments.json:
            print(json.dumps(report.gather(), indent=1))
        else:
            print(report.as_text(report.gather()))


if __name__ == "__main__":
    main()
