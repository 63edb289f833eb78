"""All kernels as one library with one header, for use without Paddle."""

import re
import shutil
from pathlib import Path

from .build import kernel_steps
from .extensions import EXTENSIONS, SOURCE_ROOT, digest
from .ninja import Step, made
from .toolchain import Toolchain


def write_library(toolchain: Toolchain, destination: Path, build_dir: Path, jobs: int) -> Path:
    every = (kernel_steps(extension, toolchain, build_dir) for extension in EXTENSIONS.values())
    steps = {step.product: step for own in every for step in own}
    product = f"kernels-{digest(toolchain.driver, *steps)}.so"
    command = [*toolchain.driver, "-shared", *steps, "-o", product]
    # The link's own stub is for nvcc's default architecture, of which 12.8 and 12.9 warn.
    command += ["-Wno-deprecated-gpu-targets"] if toolchain.release else []
    link = Step(product, command, "linking the kernels", 1, [*steps.values()])
    with made([link], toolchain.warnings(EXTENSIONS.values(), None), build_dir, jobs):
        destination.mkdir(parents=True, exist_ok=True)
        (destination / "paddle_kernels.h").write_text(standalone_header(), "utf-8")
        return Path(shutil.copy(build_dir / product, destination / "libpaddle_kernels.so"))


def standalone_header() -> str:
    """The shared types and every family's entry points, as one file."""
    headers = [SOURCE_ROOT / "common/api.h", *(e.header for e in EXTENSIONS.values())]
    text = "\n".join(header.read_text("utf-8") for header in dict.fromkeys(headers))
    text = re.sub(r'^(#include ".+"|#pragma once)\n', "", text, flags=re.MULTILINE)
    title = "// The C entry points of paddle-kernels. Link with libpaddle_kernels.so."
    return re.sub(r"\n{3,}", "\n\n", f"{title}\n#pragma once\n\n{text}")
