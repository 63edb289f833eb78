"""A copy of the checkout, in which commands run as users run them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

from paddle_kernels.builder.extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from paddle_kernels.builder.process import LOCK_FILE

USE_TOY = "import toy; print(toy.answer(), toy.__file__)"
USE_INNER = "import paddle_kernels; print(paddle_kernels.load('inner').answer())"
# The second has no module.py, and so is installed within paddle_kernels.
TOYS = (
    'EXTENSIONS = {"toy": Extension("toy", "toy"), "inner": Extension("inner", "inner", "toy")}\n'
)


class Checkout:
    """Its extensions are two toys, so that these tests do not slow down as the suite grows.

    They are built with a stand-in for Paddle, until `use_real_paddle` is called.
    """

    def __init__(self, folder):
        self.root, self.site = folder / "my checkout", folder / "site"
        self.log, self.cache = folder / "log", folder / "cache"
        for name in ("common", *PYTHON_PACKAGES):
            shutil.copytree(SOURCE_ROOT / name, self.root / name)
        shutil.copytree(SOURCE_ROOT / "tests/toy", self.root / "toy")
        (self.root / "inner").mkdir()
        shutil.copy(self.root / "toy/binding.cc", self.root / "inner")
        (self.root / "common/cpu/cpu.cc").write_text("")
        self.append("paddle_kernels/builder/extensions.py", TOYS)
        for name in ("setup_ops.py", "pyproject.toml", "LICENSE", "README.md"):
            shutil.copy(SOURCE_ROOT / name, self.root)
        self.python = sys.executable
        compiler = folder / "g++"
        compiler.write_text('#!/bin/sh\necho "$@" >> "$COMPILER_LOG"\nexec g++ "$@"\n')
        compiler.chmod(0o755)
        self.log.touch()
        self.stand_in = folder / "stand-in"
        self.stand_in.mkdir()
        shutil.copy(SOURCE_ROOT / "tests/paddle_stand_in.py", self.stand_in / "paddle.py")
        search = [str(self.site), str(self.stand_in), os.environ.get("PYTHONPATH")]
        self.env = os.environ | {
            **dict.fromkeys(["CC", "CXX"], str(compiler)),
            "COMPILER_LOG": str(self.log),
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "PADDLE_KERNELS_CACHE": str(self.cache),
            "CCACHE_DISABLE": "1",
        }

    def use_real_paddle(self):
        shutil.rmtree(self.stand_in)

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
        only = only or ["toy"]
        return self.start("setup_ops.py", "install", "--target", self.site, "--only", *only, **env)

    def run_outside(self, *arguments, succeeds=True, **env):
        return finish(self.start(*arguments, cwd=self.site.parent, **env), succeeds)

    def report(self):
        output = self.run_outside("-m", "paddle_kernels", "report", "--json")
        return {s["name"]: s for s in json.loads(output[output.index("{\n") :])["extensions"]}

    def wait_until_compiling(self, process, name):
        while name not in self.log.read_text():
            assert process.poll() is None, finish(process)
            time.sleep(0.01)

    def compiled(self):
        """The C++ sources compiled since the last call. Each link compiles architecture.cc."""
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
    ours = (*PYTHON_PACKAGES, *EXTENSIONS, LOCK_FILE)
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if not entry.name.startswith(ours):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def finish(process, succeeds=True):
    output = process.communicate()[0]
    assert (process.returncode == 0) == succeeds, output
    return output
