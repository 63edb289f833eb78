"""Finds the CuTe and CUTLASS headers, which come in PyPI's nvidia-cutlass."""

import re
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

from .process import BuildError, locked, run

CUTLASS_VERSION = "4.2.0.0"
_HEADERS = "cutlass_library/source/include"


def cutlass_flags(files: Iterable[Path], build_dir: Path) -> list[str]:
    """What the compiler needs for these files: nothing, unless one includes such a header."""
    if not any(re.search("#include <(cute|cutlass)/", file.read_text("utf-8")) for file in files):
        return []
    for installed in distributions(name="nvidia-cutlass"):
        if installed.version == CUTLASS_VERSION:
            return [f"-I{installed.locate_file(_HEADERS)}"]
    return [f"-I{_download(build_dir / 'cutlass') / _HEADERS}"]


def _download(folder: Path) -> Path:
    """Leaves the environment alone: the package's Python dependencies are of no use here."""
    package, arguments = (
        folder / CUTLASS_VERSION,
        ["install", "--no-deps", f"nvidia-cutlass=={CUTLASS_VERSION}"],
    )
    with locked(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not package.exists():
            staged = Path(scratch, "package")
            try:
                run([sys.executable, "-m", "pip", *arguments, "--target", staged], "pip")
            except BuildError as error:
                raise BuildError(
                    f"{error}\nThe attention kernels need CUTLASS's headers, which could not be "
                    f"downloaded. Install them first: pip {' '.join(arguments)}"
                ) from None
            staged.rename(package)
    return package
