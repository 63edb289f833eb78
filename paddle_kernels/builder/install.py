"""Installs built extensions and the Python packages: all of them, or none."""

import csv
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from .. import __version__
from .extensions import PYTHON_PACKAGES, SOURCE_ROOT, Extension
from .process import BuildError, locked, run

_DIST_INFO = f"paddle_kernels-{__version__}.dist-info"
_IMPORT_FROM = """
import importlib, pathlib, sys
for name in sys.argv[2:]:
    found = pathlib.Path(importlib.import_module(name).__file__).resolve()
    if found.parents[1] != pathlib.Path(sys.argv[1]).resolve():
        sys.exit(f"{name} is shadowed by {found}; remove that copy")
"""


def install(libraries: Mapping[Extension, Path], site: Path, on_path: bool) -> None:
    """`on_path` says that Python finds `site` without being told."""
    modules = [*(extension.name for extension in libraries), *PYTHON_PACKAGES]
    with locked(site), tempfile.TemporaryDirectory(dir=site, prefix=".paddle_kernels-") as scratch:
        earlier = list(site.glob("paddle_kernels-*.dist-info"))
        owned = [row for folder in earlier for row in _read_record(folder)]
        for module in modules:
            if (site / module).exists() and not any(row.parts[0] == module for row in owned):
                raise BuildError(
                    f"{site / module} belongs to another package; uninstall that, then run again"
                )
        new, old = Path(scratch, "new"), Path(scratch, "old")
        _stage(libraries, new)
        kept = [row for row in owned if row.parts[0] not in {*modules, *(f.name for f in earlier)}]
        _write_metadata(new, kept)
        _check_imports(modules, new, on_path=False)

        old.mkdir()
        with ExitStack() as undo:

            def move(source: Path, destination: Path) -> None:
                source.rename(destination)
                undo.callback(destination.rename, source)

            for folder in [*earlier, *(site / module for module in modules)]:
                if folder.exists():
                    move(folder, old / folder.name)
                # The record is replaced first, so that a killed install still owns its folders.
                if not (site / _DIST_INFO).exists():
                    move(new / _DIST_INFO, site / _DIST_INFO)
            for module in modules:
                move(new / module, site / module)
            _check_imports(modules, site, on_path)
            undo.pop_all()


def _stage(libraries: Mapping[Extension, Path], folder: Path) -> None:
    caches = shutil.ignore_patterns("__pycache__")
    for package in PYTHON_PACKAGES:
        shutil.copytree(SOURCE_ROOT / package, folder / package, ignore=caches)
    for extension, library in libraries.items():
        package_dir = folder / extension.name
        package_dir.mkdir()
        shutil.copy(SOURCE_ROOT / extension.folder / "module.py", package_dir / "__init__.py")
        shutil.copy(library, package_dir / "_native.so")


def _read_record(dist_info: Path) -> list[Path]:
    with (dist_info / "RECORD").open(newline="", encoding="utf-8") as record:
        return [Path(row[0]) for row in csv.reader(record)]


def _write_metadata(folder: Path, kept: Iterable[Path]) -> None:
    """Records the staged files and those kept from before, so that pip can uninstall them."""
    dist_info = folder / _DIST_INFO
    dist_info.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: paddle-kernels\nVersion: {__version__}\n"
    (dist_info / "METADATA").write_text(metadata)
    with (dist_info / "RECORD").open("w", newline="", encoding="utf-8") as record:
        staged = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        csv.writer(record).writerows([path, "", ""] for path in sorted([*staged, *kept]))


def _check_imports(modules: list[str], site: Path, on_path: bool) -> None:
    search = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search = [entry for entry in search if entry and Path(entry).resolve() != SOURCE_ROOT]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search if on_path else [str(site), *search])
    }
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [sys.executable, "-c", _IMPORT_FROM, str(site), *modules]
        run(command, "importing the new modules", Path(elsewhere), environment)
