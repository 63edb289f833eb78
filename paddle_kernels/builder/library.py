"""All kernels as one library with one header, for use without Paddle."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .cache import compile_kernel, digest, refresh
from .extensions import EXTENSIONS, SOURCE_ROOT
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
    """The shared types and every family's entry points, as one file."""
    headers = dict.fromkeys(
        [SOURCE_ROOT / "common/api.h", *(e.header for e in EXTENSIONS.values())]
    )
    text = "\n".join(header.read_text("utf-8") for header in headers)
    text = re.sub(r'^(#include ".+"|#pragma once)\n', "", text, flags=re.MULTILINE)
    title = "// The C entry points of paddle-kernels. Link with libpaddle_kernels.so."
    return re.sub(r"\n{3,}", "\n\n", f"{title}\n#pragma once\n\n{text}")
