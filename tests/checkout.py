"""A copy of the checkout, in which commands run as users run them."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from paddle_kernels.builder.extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT

USE_FAST_LN = """
import fast_ln, paddle
y = fast_ln.fast_rms_norm(paddle.full([1, 4], 3.0), paddle.ones([4]), 0.0)[0]
assert y.numpy().round(5).tolist() == [[1, 1, 1, 1]]
print(fast_ln.__file__)
"""


class Checkout:
    def __init__(self, folder):
        self.root, self.site, self.log = folder / "my checkout", folder / "site", folder / "log"
        for name in {"common", *PYTHON_PACKAGES, *(e.folder for e in EXTENSIONS.values())}:
            shutil.copytree(SOURCE_ROOT / name, self.root / name)
        for name in ("setup_ops.py", "pyproject.toml", "LICENSE"):
            shutil.copy(SOURCE_ROOT / name, self.root)
        self.python = sys.executable
        compiler = folder / "g++"
        compiler.write_text('#!/bin/sh\necho "$@" >> "$COMPILER_LOG"\nexec g++ "$@"\n')
        compiler.chmod(0o755)
        self.log.touch()
        search = os.pathsep.join([str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])])
        self.env = os.environ | {
            **dict.fromkeys(["CC", "CXX"], str(compiler)),
            "COMPILER_LOG": str(self.log),
            "PYTHONPATH": search,
            "PADDLE_KERNELS_CACHE": str(folder / "cache"),
            "CCACHE_DISABLE": "1",
        }

    def start(self, *arguments, cwd=None, **env):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [self.python, *arguments],
            cwd=cwd or self.root,
            env=self.env | env,
            start_new_session=True,
            **options,
        )

    def start_install(self, *only, **env):
        only = only or ["fast_ln"]
        return self.start("setup_ops.py", "install", "--target", self.site, "--only", *only, **env)

    def compiled(self):
        """The C++ sources compiled since the last call."""
        names = re.findall(r" -c .*?(\w+\.cc) ", self.log.read_text())
        self.log.write_text("")
        return sorted(names)

    def installed(self):
        files = (p for p in self.site.rglob("*") if p.is_file() and p.suffix != ".pyc")
        return {path: path.read_bytes() for path in files}

    def append(self, name, text):
        with (self.root / name).open("a") as source:
            source.write(text)


def environment_without_us(folder):
    """Returns the Python of a new environment that has this one's other packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    ours = (*PYTHON_PACKAGES, *EXTENSIONS)
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if not entry.name.startswith(ours):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def finish(process, succeeds=True):
    output = process.communicate()[0]
    assert (process.returncode == 0) == succeeds, output
    return output
