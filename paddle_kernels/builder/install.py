"""Installs built extensions and the Python packages: all of them, or none."""

import csv
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT, Extension
from .layout import DIST_INFO, MARKER, Libraries, stage
from .process import LOCK_FILE, BuildError, locked, run
from .record import LIBRARY, Record, damage

_LOAD = "import sys, paddle_kernels, mamba_ssm_paddle; [*map(paddle_kernels.load, sys.argv[1:])]"
_FIND = """
import importlib.util, pathlib, sys
for name in sys.argv[2:]:
    found = pathlib.Path(importlib.util.find_spec(name).origin).resolve()
    if found.parents[1] != pathlib.Path(sys.argv[1]):
        sys.exit(f"{name} is shadowed by {found}; remove that copy")
"""


def _owned(site: Path) -> set[str]:
    """What an earlier install of ours put there. Its list of files may be damaged."""
    infos = [folder.name for folder in site.glob("paddle_kernels-*.dist-info")]
    lists = [file.read_text("utf-8") for info in infos for file in (site / info).glob("RECORD")]
    listed = {line.split(",")[0].split("/")[0] for text in lists for line in text.splitlines()}
    packages = (*PYTHON_PACKAGES, *(e.place.parts[0] for e in EXTENSIONS.values()))
    marked = {name for name in packages if (site / name / MARKER).exists()}
    present = {path.name for path in site.glob("*")} - {LOCK_FILE}
    return {*infos, *listed, *marked} & present if infos else set()


def _installed(site: Path) -> dict[Extension, Path | None]:
    owned = _owned(site)
    ours = (e for e in EXTENSIONS.values() if e.place.parts[0] in owned)
    libraries = {e: site / e.place / LIBRARY for e in ours if (site / e.place).exists()}
    return {e: library if library.exists() else None for e, library in libraries.items()}


def outdated(site: Path) -> list[str]:
    """Our libraries there that are damaged, or do not match these sources."""
    with locked(site):
        return [
            extension.name
            for extension, library in _installed(site).items()
            if library and (damage(library) or Record.of(library).sources != extension.digest())
        ]


def install(libraries: Libraries, site: Path, build_dir: Path, on_path: bool) -> None:
    """Other extensions stay. `on_path` says that Python finds `site` without being told."""
    compiled = [extension.name for extension, library in libraries.items() if library]
    packages = [*PYTHON_PACKAGES, *(e.name for e in libraries if e.module.exists())]
    with locked(site), tempfile.TemporaryDirectory(dir=site, prefix=".paddle_kernels-") as scratch:
        new, old, owned = Path(scratch, "new"), Path(scratch, "old"), _owned(site)
        stage({**_installed(site), **libraries}, new, build_dir)
        names = {path.name for path in new.iterdir()}
        if foreign := [site / name for name in names - owned if (site / name).exists()]:
            raise BuildError(
                f"{foreign[0]} belongs to another package; uninstall that, then run again"
            )
        with (new / DIST_INFO / "RECORD").open("w", newline="", encoding="utf-8") as listing:
            files = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
            csv.writer(listing).writerows((file, "", "") for file in (*files, LOCK_FILE))
        _run_outside([_LOAD, *compiled], [new])

        old.mkdir()
        with ExitStack() as undo:
            # The list of files goes first, so that a killed install still owns its folders.
            for name in sorted(names | owned, key=lambda name: name != DIST_INFO):
                for source, destination in ((site / name, old / name), (new / name, site / name)):
                    if source.exists():
                        source.rename(destination)
                        undo.callback(destination.rename, source)
            _run_outside([_FIND, str(site.resolve()), *packages], [] if on_path else [site])
            undo.pop_all()


def _run_outside(program: list[str], first_on_path: list[Path]) -> None:
    search = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search = [entry for entry in search if entry and Path(entry).resolve() != SOURCE_ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, first_on_path), *search])}
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [sys.executable, "-c", *program]
        run(command, "importing the new modules", Path(elsewhere), environment)
