"""Installs built extensions and the Python packages: all of them, or none."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .cache import sources_digest
from .extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from .layout import DIST_INFO, Libraries, read_file_list, stage, write_file_list
from .process import BuildError, locked, run
from .record import LIBRARY, Record

_IMPORT_FROM = """
import importlib, pathlib, sys
for name in sys.argv[2:]:
    found = pathlib.Path(importlib.import_module(name).__file__).resolve()
    if found.parents[1] != pathlib.Path(sys.argv[1]).resolve():
        sys.exit(f"{name} is shadowed by {found}; remove that copy")
"""


def outdated(site: Path) -> list[str]:
    """Our extensions there that do not match these sources, and so this Python package."""

    def is_current(name: str) -> bool:
        library, extension = site / name / LIBRARY, EXTENSIONS[name]
        if not library.exists():
            return library.with_name("__init__.py").read_bytes() == extension.module.read_bytes()
        has_record = Record.path(library).exists()
        return has_record and Record.of(library).sources == sources_digest(extension)

    with locked(site):
        owned = {row.parts[0] for info in _dist_infos(site) for row in read_file_list(info)}
        present = [name for name in EXTENSIONS if (site / name / "__init__.py").exists()]
        return [name for name in present if name in owned and not is_current(name)]


def _dist_infos(site: Path) -> list[Path]:
    return list(site.glob("paddle_kernels-*.dist-info"))


def install(libraries: Libraries, site: Path, on_path: bool) -> None:
    """`on_path` says that Python finds `site` without being told."""
    modules = [*(extension.name for extension in libraries), *PYTHON_PACKAGES]
    ready = [*(e.name for e, library in libraries.items() if library), *PYTHON_PACKAGES]
    with locked(site), tempfile.TemporaryDirectory(dir=site, prefix=".paddle_kernels-") as scratch:
        earlier = _dist_infos(site)
        owned = [row for folder in earlier for row in read_file_list(folder)]
        for module in modules:
            if (site / module).exists() and not any(row.parts[0] == module for row in owned):
                raise BuildError(
                    f"{site / module} belongs to another package; uninstall that, then run again"
                )
        new, old = Path(scratch, "new"), Path(scratch, "old")
        stage(libraries, new)
        kept = [row for row in owned if row.parts[0] not in {*modules, *(f.name for f in earlier)}]
        write_file_list(new, kept)
        _check_imports(ready, new, on_path=False)

        old.mkdir()
        with ExitStack() as undo:

            def move(source: Path, destination: Path) -> None:
                source.rename(destination)
                undo.callback(destination.rename, source)

            for folder in [*earlier, *(site / module for module in modules)]:
                if folder.exists():
                    move(folder, old / folder.name)
                # The record is replaced first, so that a killed install still owns its folders.
                if not (site / DIST_INFO).exists():
                    move(new / DIST_INFO, site / DIST_INFO)
            for module in modules:
                move(new / module, site / module)
            _check_imports(ready, site, on_path)
            undo.pop_all()


def _check_imports(modules: list[str], site: Path, on_path: bool) -> None:
    search = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search = [entry for entry in search if entry and Path(entry).resolve() != SOURCE_ROOT]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search if on_path else [str(site), *search])
    }
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [sys.executable, "-c", _IMPORT_FROM, str(site), *modules]
        run(command, "importing the new modules", Path(elsewhere), environment)
