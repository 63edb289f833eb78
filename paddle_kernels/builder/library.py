"""All kernels as one library with one header, for use without Paddle."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cache import compile_kernel, digest, refresh
from .extensions import EXTENSIONS, PUBLIC_HEADER, SOURCE_ROOT
from .process import locked, run
from .toolchain import Toolchain


def build_library(toolchain: Toolchain, build_dir: Path, jobs: int) -> Path:
    sources = toolchain.compilations(EXTENSIONS.values())
    with locked(build_dir), ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(lambda s: compile_kernel(s, sources[s], build_dir), sources))
        library = build_dir / f"kernels-{digest(objects)}.so"
        linker = toolchain.cuda.command() if toolchain.cuda else [*toolchain.cxx, "-pthread"]
        command: list[str | Path] = [*linker, "-shared", *objects, "-o", library]
        refresh(library, objects, lambda: run(command, "linking the kernels"))
    return library


def standalone_header() -> str:
    """The public header, with the project's headers in place of its includes."""
    include = re.compile(r'^#include "(.+)"\n', re.MULTILINE)

    def body(match: re.Match[str]) -> str:
        text = (SOURCE_ROOT / match[1]).read_text("utf-8").replace("#pragma once\n", "")
        return re.sub(r"\n{3,}", "\n\n", include.sub("", text)) + "\n"

    return include.sub(body, PUBLIC_HEADER.read_text("utf-8"))
