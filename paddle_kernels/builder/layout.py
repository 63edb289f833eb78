"""The files of an installed suite, which an install moves into place and a wheel holds."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from .. import __version__
from .extensions import (
    EXTENSIONS,
    PACKAGE_ROOT,
    PYTHON_PACKAGES,
    SHIPPED_SOURCES,
    SOURCE_ROOT,
    Extension,
)
from .record import LIBRARY, Record
from .tools import provide

DISTRIBUTION = f"paddle_kernels-{__version__}"
DIST_INFO = f"{DISTRIBUTION}.dist-info"
MARKER = "py.typed"  # Every package of ours has one.

# None leaves an extension to be compiled on first use.
Libraries = Mapping[Extension, Path | None]


def metadata(build_dir: Path) -> str:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        sys.path.append(str(provide("tomli", "tomli", build_dir).parent))
        import tomli as tomllib
    project = tomllib.loads((SOURCE_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    fields = [
        ("Metadata-Version", "2.1"),
        ("Name", project["name"]),
        ("Version", __version__),
        ("Summary", project["description"]),
        ("License", project["license"]),
        ("Requires-Python", project["requires-python"]),
        *(("Requires-Dist", requirement) for requirement in project["dependencies"]),
    ]
    return "".join(f"{name}: {value}\n" for name, value in fields)


def copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def copy_library(library: Path, folder: Path) -> None:
    copy_file(library, folder / LIBRARY)
    copy_file(Record.path(library), Record.path(folder / LIBRARY))


def stage(libraries: Libraries, folder: Path, build_dir: Path, editable: bool = False) -> None:
    copy_file(SOURCE_ROOT / "LICENSE", folder / DIST_INFO / "LICENSE")
    (folder / DIST_INFO / "METADATA").write_text(metadata(build_dir))
    if editable:
        (folder / "paddle_kernels.pth").write_text(f"{PACKAGE_ROOT}\n")
        # pip removes a folder only if it held a file.
        copy_file(PACKAGE_ROOT / "paddle_kernels" / MARKER, folder / "paddle_kernels" / MARKER)
    else:
        left_out = shutil.ignore_patterns("__pycache__", SHIPPED_SOURCES.name, "_ext")
        for package in PYTHON_PACKAGES:
            shutil.copytree(PACKAGE_ROOT / package, folder / package, ignore=left_out)
        sources = {file for extension in EXTENSIONS.values() for file in extension.files()}
        for source in (*sources, SOURCE_ROOT / "LICENSE", SOURCE_ROOT / "pyproject.toml"):
            copy_file(source, folder / SHIPPED_SOURCES / source.relative_to(SOURCE_ROOT))
    for extension, library in libraries.items():
        place = folder / extension.place
        place.mkdir(parents=True)
        (place / MARKER).touch()
        if extension.module.exists():
            copy_file(extension.module, place / "__init__.py")
        if library:
            copy_library(library, place)
