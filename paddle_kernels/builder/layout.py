"""The files of an installed suite, which an install moves into place and a wheel zips."""

import base64
import csv
import hashlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from .. import __version__
from .cache import with_headers
from .extensions import (
    EXTENSIONS,
    PACKAGE_ROOT,
    PYTHON_PACKAGES,
    SHIPPED_SOURCES,
    SOURCE_ROOT,
    Extension,
)
from .record import LIBRARY, Record

DISTRIBUTION = f"paddle_kernels-{__version__}"
DIST_INFO = f"{DISTRIBUTION}.dist-info"
METADATA = f"""\
Metadata-Version: 2.1
Name: paddle-kernels
Version: {__version__}
Summary: Fast norm, convolution, scan and attention operators for Paddle, on GPU and CPU
License: Apache-2.0
Requires-Python: >=3.10
Requires-Dist: setuptools
"""

# None leaves an extension to be compiled on first use.
Libraries = Mapping[Extension, Path | None]


def copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def files_in(folder: Path) -> list[Path]:
    paths = folder.rglob("*")
    return sorted(p for p in paths if p.is_file() and p.parent.name != "__pycache__")


def stage(libraries: Libraries, folder: Path) -> None:
    left_out = shutil.ignore_patterns("__pycache__", SHIPPED_SOURCES.name)
    for package in PYTHON_PACKAGES:
        shutil.copytree(PACKAGE_ROOT / package, folder / package, ignore=left_out)
    sources = [source for extension in EXTENSIONS.values() for source in extension.all_sources()]
    for source in with_headers([*sources, SOURCE_ROOT / "LICENSE"]):
        copy_file(source, folder / SHIPPED_SOURCES / source.relative_to(SOURCE_ROOT))
    for extension, library in libraries.items():
        package_dir = folder / extension.name
        copy_file(extension.module, package_dir / "__init__.py")
        (package_dir / "py.typed").touch()
        if library:
            copy_file(library, package_dir / LIBRARY)
            copy_file(Record.path(library), Record.path(package_dir / LIBRARY))
    copy_file(SOURCE_ROOT / "LICENSE", folder / DIST_INFO / "LICENSE")
    (folder / DIST_INFO / "METADATA").write_text(METADATA)


def write_file_list(folder: Path, kept: Iterable[Path] = ()) -> None:
    """Lists the staged files and those kept from before, so that pip can uninstall them."""
    rows: list[tuple[object, ...]] = [(path, "", "") for path in (*kept, Path(DIST_INFO, "RECORD"))]
    for path in files_in(folder):
        data = path.read_bytes()
        checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.append((path.relative_to(folder), f"sha256={checksum}", len(data)))
    with (folder / DIST_INFO / "RECORD").open("w", newline="", encoding="utf-8") as listing:
        csv.writer(listing).writerows(rows)


def read_file_list(dist_info: Path) -> list[Path]:
    with (dist_info / "RECORD").open(newline="", encoding="utf-8") as listing:
        return [Path(row[0]) for row in csv.reader(listing)]
