"""Writes the wheel and the source distribution."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from .extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from .layout import DIST_INFO, DISTRIBUTION, Libraries, metadata, stage
from .process import run
from .record import Record
from .tools import provide

_PROJECT_FILES = ("LICENSE", "README.md", "pyproject.toml", "setup_ops.py")
_FOLDERS = ("benchmarks", "common", "docs", "examples", "ops", "requirements", "scripts", "tests")


def write_wheel(libraries: Libraries, destination: Path, build_dir: Path, editable: bool) -> Path:
    fields = {"Wheel-Version": "1.0", "Generator": "paddle-kernels", "Root-Is-Purelib": "false"}
    fields["Tag"] = "py3-none-any"
    if record := next(map(Record.of, filter(None, libraries.values())), None):
        # The build tag tells apart wheels for different Paddles and GPUs.
        built_for = "_sm".join(map(str, [record.runtime.paddle, *record.architectures]))
        fields["Build"] = re.sub(r"[^\w.]", "_", built_for)
        python = f"cp{sysconfig.get_config_var('py_version_nodot')}"
        fields["Tag"] = f"{python}-{python}-{sysconfig.get_platform().replace('-', '_')}"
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
    kept = {*_PROJECT_FILES, *_FOLDERS, *PYTHON_PACKAGES, *(e.folder for e in EXTENSIONS.values())}

    def left_out(folder: str, names: list[str]) -> set[str]:
        return {*names} - kept if Path(folder) == SOURCE_ROOT else {"__pycache__"}

    with tempfile.TemporaryDirectory() as scratch:
        root = shutil.copytree(SOURCE_ROOT, Path(scratch, DISTRIBUTION), ignore=left_out)
        (root / "PKG-INFO").write_text(metadata(build_dir))
        stem = str(destination / DISTRIBUTION)
        return Path(shutil.make_archive(stem, "gztar", scratch, DISTRIBUTION))
