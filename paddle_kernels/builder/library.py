"""All kernels as one library with one header, for use without Paddle."""

import re
from pathlib import Path

from .build import kernel_steps
from .extensions import EXTENSIONS, SOURCE_ROOT, digest
from .ninja import Step, made
from .toolchain import Toolchain


def build_library(toolchain: Toolchain, build_dir: Path, jobs: int) -> Path:
    every = (kernel_steps(extension, toolchain, build_dir) for extension in EXTENSIONS.values())
    steps = {step.product: step for own in every for step in own}
    product = f"kernels-{digest(toolchain.driver, *steps)}.so"
    command = [*toolchain.driver, "-shared", *steps, "-o", product]
    with made(
        [Step(product, command, "linking the kernels", 1, [*steps.values()])], build_dir, jobs
    ):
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
