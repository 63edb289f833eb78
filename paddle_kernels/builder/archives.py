"""Writes the wheel and the source distribution."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from .extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from .layout import DIST_INFO, DISTRIBUTION, Libraries, copy_file, metadata, stage
from .process import run
from .record import Record
from .tools import provide

_PROJECT_FILES = ("LICENSE", "README.md", "pyproject.toml", "setup_ops.py")
_FOLDERS = ("benchmarks", "common", "docs", "examples", "ops", "requirements", "scripts", "tests")


def write_wheel(
    libraries: Libraries, destination: Path, build_dir: Path, editable: bool = False
) -> Path:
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
    search = [provide(name, name, build_dir).parent for name in ("wheel", "packaging")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search))}
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        folder = Path(scratch, "files")
        stage(libraries, folder, build_dir, editable)
        (folder / DIST_INFO / "WHEEL").write_text("".join(f"{k}: {v}\n" for k, v in fields.items()))
        command = [sys.executable, "-m", "wheel", "pack", "files"]
        run(command, "packing the wheel", Path(scratch), environment)
        (wheel,) = Path(scratch).glob("*.whl")
        return wheel.replace(destination / wheel.name)


def write_sdist(destination: Path, build_dir: Path) -> Path:
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root, left_out = Path(scratch, DISTRIBUTION), shutil.ignore_patterns("__pycache__")
        for name in {*_FOLDERS, *PYTHON_PACKAGES, *(e.folder for e in EXTENSIONS.values())}:
            if (SOURCE_ROOT / name).is_dir():
                shutil.copytree(
                    SOURCE_ROOT / name, root / name, False, left_out, dirs_exist_ok=True
                )
        for name in _PROJECT_FILES:
            copy_file(SOURCE_ROOT / name, root / name)
        (root / "PKG-INFO").write_text(metadata(build_dir))
        archive = shutil.make_archive(str(root), "gztar", scratch, DISTRIBUTION)
        return Path(shutil.move(archive, destination / Path(archive).name))
