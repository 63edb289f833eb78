"""pip's ways to install and uninstall, in an environment of their own outside the checkout."""

import ast
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import paddle_kernels as pk
from paddle_kernels.builder.archives import write_sdist
from paddle_kernels.builder.extensions import EXTENSIONS, SOURCE_ROOT
from tests.checkout import USE_INNER, USE_TOY

INSTALL = ("-m", "pip", "install", "--no-cache-dir")
UNINSTALL = ("-m", "pip", "uninstall", "--yes", "paddle-kernels")


class User:
    def __init__(self, python, search):
        self.python, self.folder, self.search = python, python.parents[1], str(search)
        self.before = self.files()

    def run(self, *arguments, succeeds=True, **env):
        env = {"PYTHONPATH": self.search, "PADDLE_KERNELS_CACHE": str(self.folder.parent)} | env
        env = os.environ | env
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run([self.python, *arguments], cwd=self.folder, env=env, **options)
        assert (result.returncode == 0) == succeeds, result.stdout
        return result.stdout

    def files(self):
        (site,) = self.folder.glob("lib/*/site-packages")
        return sorted(path.name for path in site.iterdir())

    def uninstall(self):
        self.run(*UNINSTALL)
        assert self.files() == self.before


@pytest.fixture
def user(environment, checkout):
    return User(environment, checkout.stand_in)


def test_wheel(user, checkout, tmp_path):
    checkout.use_real_paddle()
    user.run(SOURCE_ROOT / "setup_ops.py", "bdist_wheel", "--dist-dir", tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").iterdir()
    user.run(*INSTALL, "--no-index", wheel)
    assert {extension.place.parts[0] for extension in EXTENSIONS.values()} < set(user.files())
    assert "skipped" not in user.run("-m", "paddle_kernels", "check", CXX="no-compiler")
    assert next(user.folder.glob("lib/*/site-packages/paddle_kernels/py.typed"))
    user.uninstall()


def test_uninstall_after_setup_ops(user, checkout):
    user.run(checkout.root / "setup_ops.py", "install")
    assert str(user.folder) in user.run("-c", f"{USE_TOY}; {USE_INNER}")
    user.uninstall()


def test_sdist(user, checkout, tmp_path):
    user.run(checkout.root / "setup_ops.py", "sdist", "--dist-dir", tmp_path / "dist")
    (sdist,) = (tmp_path / "dist").iterdir()
    assert "pass --no-build-isolation to pip" in user.run(*INSTALL, sdist, succeeds=False)
    assert user.files() == user.before
    user.run(*INSTALL, "--no-build-isolation", sdist, PADDLE_KERNELS_ONLY="toy")
    assert str(user.folder) in user.run("-c", USE_TOY)
    user.uninstall()


def test_sdist_holds_every_source(tmp_path):
    with tarfile.open(write_sdist(tmp_path, tmp_path)) as archive:
        held = {SOURCE_ROOT / name.partition("/")[2] for name in archive.getnames()}
    assert held >= {file for extension in EXTENSIONS.values() for file in extension.files()}


def test_editable_install_follows_the_checkout(user, checkout):
    user.run(*INSTALL, "--editable", checkout.root)
    assert "\n42 " in user.run("-c", USE_TOY)
    kernel = checkout.root / "toy/toy_cpu.cc"
    kernel.write_text(kernel.read_text().replace("42", "43"))
    checkout.append("paddle_kernels/__init__.py", "print('edited')\n")
    output = user.run("-c", USE_TOY)
    assert "edited" in output and "\n43 " in output and "binding.cc" not in output
    user.uninstall()


def test_git_url_without_compiling(user, checkout):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        subprocess.run(["git", *command], cwd=checkout.root, check=True, capture_output=True)
    url = f"git+{checkout.root.as_uri()}"
    user.run(*INSTALL, url, PADDLE_KERNELS_JIT="1", CXX="no-compiler")
    assert "on first use" in user.run("-m", "paddle_kernels", "report")
    user.uninstall()


def test_import_loads_nothing():
    program = """
import sys
before = set(sys.modules)
import paddle_kernels
assert not [name for name in set(sys.modules) - before if name.startswith("paddle")][1:]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_type_checkers_see_every_name():
    tree = ast.parse(Path(pk.__file__).read_text())
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and n.level]
    assert {name.asname: n.module for n in imports for name in n.names} == pk._MODULES
