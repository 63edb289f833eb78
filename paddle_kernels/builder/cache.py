"""Build products that are made again only when what they were made from has changed."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from .cutlass import cutlass_flags
from .extensions import SOURCE_ROOT, Extension
from .process import run
from .toolchain import Toolchain


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def with_headers(sources: Iterable[Path]) -> list[Path]:
    """The sources, and the project's headers that they include directly or not."""
    found = list(sources)
    for path in found:
        for name in re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
            header = SOURCE_ROOT / name
            if header.is_file() and header not in found:
                found.append(header)
    return found


def sources_digest(extension: Extension) -> str:
    return digest(path.read_bytes() for path in with_headers(extension.all_sources()))


def refresh(product: Path, inputs: Iterable[Path], make: Callable[[], object]) -> bool:
    """Calls `make` unless the product is current, and says whether it did."""
    stamp = product.with_name(f"{product.name}.stamp")
    current = digest(path.read_bytes() for path in inputs)
    if product.exists() and stamp.exists() and stamp.read_text() == current:
        return False
    # The stamp goes first and returns last, so an interrupted product is never taken as current.
    stamp.unlink(missing_ok=True)
    product.parent.mkdir(parents=True, exist_ok=True)
    make()
    stamp.write_text(current)
    return True


def compile_kernel(source: Path, toolchain: Toolchain, build_dir: Path) -> Path:
    inputs = with_headers([source])
    command = [*toolchain.command(source), *cutlass_flags(inputs, build_dir)]
    settings = digest([source, command, toolchain.version(source)])
    product = build_dir / "kernels" / f"{source.stem}-{settings}.o"
    launcher = ["ccache"] if shutil.which("ccache") else []

    def make() -> None:
        # Elsewhere first: the compiler of a killed build may still be writing its own.
        with tempfile.TemporaryDirectory(dir=product.parent) as scratch:
            purpose = f"compiling {source.relative_to(SOURCE_ROOT)}"
            run([*launcher, *command, "-c", source, "-o", Path(scratch, "kernel.o")], purpose)
            Path(scratch, "kernel.o").replace(product)

    refresh(product, inputs, make)
    return product
