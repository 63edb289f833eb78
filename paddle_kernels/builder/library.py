"""All kernels as one library with one header, for use without Paddle."""

import re
from pathlib import Path

from .build import kernel_steps
from .extensions import EXTENSIONS, SOURCE_ROOT, digest
from .ninja import Step, make
from .process import locked, tell
from .toolchain import Toolchain


def build_library(toolchain: Toolchain, build_dir: Path, jobs: int) -> Path:
    extensions = EXTENSIONS.values()
    steps = {s.product: s for e in extensions for s in kernel_steps(e, toolchain, build_dir)}
    linker = toolchain.nvcc([]) if toolchain.cuda else [*toolchain.cxx, "-pthread"]
    product = f"objects/kernels-{digest(linker, *steps)}.so"
    command = [*linker, "-shared", *steps, "-o", product]
    link = Step(product, command, "linking the kernels", 1, [*steps.values()], has_depfile=False)
    with locked(build_dir) as lock:
        make([link], {file for e in extensions for file in e.files()}, build_dir, lock, jobs, tell)
    return build_dir / product


def standalone_header() -> str:
    """The shared types and every family's entry points, as one file."""
    headers = dict.fromkeys(
        [SOURCE_ROOT / "common/api.h", *(e.header for e in EXTENSIONS.values())]
    )
    text = "\n".join(header.read_text("utf-8") for header in headers)
    text = re.sub(r'^(#include ".+"|#pragma once)\n', "", text, flags=re.MULTILINE)
    title = "// The C entry points of paddle-kernels. Link with libpaddle_kernels.so."
    return re.sub(r"\n{3,}", "\n\n", f"{title}\n#pragma once\n\n{text}")
