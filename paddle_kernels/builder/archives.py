"""Writes the wheel and the source distribution."""

import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from .extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from .layout import (
    DIST_INFO,
    DISTRIBUTION,
    METADATA,
    Libraries,
    copy_file,
    files_in,
    stage,
    write_file_list,
)
from .record import Record

_PROJECT_FILES = ("LICENSE", "README.md", "pyproject.toml", "setup_ops.py")
_PROJECT_FOLDERS = ("benchmarks", "common", "docs", "examples", "requirements", "scripts", "tests")


def write_wheel(libraries: Libraries, destination: Path) -> Path:
    records = [Record.of(library) for library in libraries.values() if library]
    fields = {"Wheel-Version": "1.0", "Generator": "paddle-kernels", "Root-Is-Purelib": "false"}
    if records:
        # The build tag tells apart wheels for different Paddles and GPUs.
        built_for = [records[0].runtime.paddle, *(f"sm{sm}" for sm in records[0].architectures)]
        fields["Build"] = re.sub(r"[^\w.]", "_", "_".join(built_for))
        python = f"cp{sys.version_info.major}{sys.version_info.minor}"
        fields["Tag"] = f"{python}-{python}-{sysconfig.get_platform().replace('-', '_')}"
    else:
        fields["Tag"] = "py3-none-any"
    name = "-".join(filter(None, [DISTRIBUTION, fields.get("Build"), fields["Tag"]]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        stage(libraries, folder)
        (folder / DIST_INFO / "WHEEL").write_text("".join(f"{k}: {v}\n" for k, v in fields.items()))
        write_file_list(folder)
        return _archive(folder, "zip", destination / f"{name}.whl")


def write_sdist(destination: Path) -> Path:
    folders = {*_PROJECT_FOLDERS, *PYTHON_PACKAGES, *(e.folder for e in EXTENSIONS.values())}
    files = [SOURCE_ROOT / name for name in _PROJECT_FILES]
    files += [file for name in folders for file in files_in(SOURCE_ROOT / name)]
    with tempfile.TemporaryDirectory() as scratch:
        for file in files:
            copy_file(file, Path(scratch, DISTRIBUTION, file.relative_to(SOURCE_ROOT)))
        Path(scratch, DISTRIBUTION, "PKG-INFO").write_text(METADATA)
        return _archive(
            Path(scratch), "gztar", destination / f"{DISTRIBUTION}.tar.gz", DISTRIBUTION
        )


def _archive(root: Path, kind: str, path: Path, within: str = ".") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        return Path(shutil.make_archive(f"{scratch}/archive", kind, root, within)).replace(path)
