"""setup_ops.py, run as users run it, on a copy of the checkout."""

import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import paddle
import pytest

from paddle_kernels._extensions import require
from paddle_kernels.builder.build import find_target
from paddle_kernels.builder.cache import with_headers
from paddle_kernels.builder.cutlass import CUTLASS_VERSION, cutlass_flags
from paddle_kernels.builder.extensions import EXTENSIONS, PYTHON_PACKAGES, SOURCE_ROOT
from paddle_kernels.builder.install import install
from paddle_kernels.builder.process import BuildError
from paddle_kernels.builder.toolchain import Cuda, Toolchain, choose_architectures, find_cuda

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
        shutil.copy(SOURCE_ROOT / "setup_ops.py", self.root)
        compiler = folder / "g++"
        compiler.write_text('#!/bin/sh\necho "$@" >> "$COMPILER_LOG"\nexec g++ "$@"\n')
        compiler.chmod(0o755)
        self.log.touch()
        search = os.pathsep.join([str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])])
        self.env = os.environ | {
            **dict.fromkeys(["CC", "CXX"], str(compiler)),
            "COMPILER_LOG": str(self.log),
            "PYTHONPATH": search,
        }

    def start(self, *arguments, **env):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.root,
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


def finish(process, succeeds=True):
    output = process.communicate()[0]
    assert (process.returncode == 0) == succeeds, output
    return output


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_rebuilds_only_what_changed_and_survives_failures(checkout):
    # Paddle's ABI must win over the user's flags.
    checkout.env["CXXFLAGS"] = "-D_GLIBCXX_USE_CXX11_ABI=0"
    assert "[1/1] fast_ln: built" in finish(checkout.start_install())
    assert checkout.compiled() == ["binding.cc", "cpu.cc", "norm_cpu.cc"]
    assert not (checkout.site / "fused_ln").exists()

    assert "[1/1] fast_ln: up to date" in finish(checkout.start_install())
    assert checkout.compiled() == []

    checkout.append("fused_ln/norm_binding.h", "// changed\n")
    finish(checkout.start_install())
    assert checkout.compiled() == ["binding.cc"]

    before = checkout.installed()
    for name, text, message in [
        ("fused_ln/norm_cpu.cc", "#error a broken kernel\n", "#error a broken kernel"),
        ("fast_ln/binding.cc", "#error a broken binding\n", "#error a broken binding"),
        ("fast_ln/module.py", "raise ImportError('a broken module')\n", "a broken module"),
    ]:
        original = (checkout.root / name).read_text()
        checkout.append(name, text)
        output = finish(checkout.start_install(), succeeds=False)
        assert message in output and "error: " in output
        assert checkout.installed() == before
        (checkout.root / name).write_text(original)

    finish(checkout.start_install("paddle_bwd_ops"))
    record = next(checkout.site.glob("*.dist-info/RECORD")).read_text()
    listed = {checkout.site / line.split(",")[0] for line in record.splitlines()}
    assert listed == set(checkout.installed())

    # From the checkout, whose fast_ln folder must not shadow the module, and without build/.
    shutil.rmtree(checkout.root / "build")
    assert str(checkout.site) in finish(checkout.start("-c", USE_FAST_LN))


def test_killed_build_then_eight_at_once(checkout):
    process = checkout.start_install()
    while "norm_cpu.cc" not in checkout.log.read_text():
        assert process.poll() is None, finish(process)
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, succeeds=False)
    checkout.compiled()

    outputs = [finish(process) for process in [checkout.start_install() for _ in range(8)]]
    compiled = checkout.compiled()
    assert "binding.cc" in compiled and len(compiled) == len(set(compiled))
    assert sum("up to date" in output for output in outputs) == 7
    finish(checkout.start("-c", USE_FAST_LN))


def test_keeps_another_packages_folder(tmp_path):
    (tmp_path / "mamba_ssm_paddle").mkdir()
    with pytest.raises(BuildError, match="mamba_ssm_paddle belongs to another package"):
        install({}, tmp_path, on_path=False)
    assert [path.name for path in tmp_path.iterdir()] == ["mamba_ssm_paddle"]


def test_failed_final_import_undoes_the_install(tmp_path, monkeypatch):
    site, other = tmp_path / "site", tmp_path / "other"
    for folder in (site, other):
        install({}, folder, on_path=False)
    (site / "paddle_kernels" / "marker").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(other), str(site)]))
    with pytest.raises(BuildError, match="paddle_kernels is shadowed by"):
        install({}, site, on_path=True)
    assert (site / "paddle_kernels" / "marker").exists()
    assert {path.name for path in site.iterdir()} == {path.name for path in other.iterdir()}


def test_missing_extension_says_how_to_install_it(tmp_path, monkeypatch):
    (tmp_path / "only_sources").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("only_sources", "no_such_folder"):
        with pytest.raises(ImportError, match=f"setup_ops.py install --only {name}"):
            require(name)


@pytest.mark.parametrize(
    "setting, present, expected",
    [
        ("", [], (75, 80, 90)),
        ("", [90, 86, 90], (86, 90)),
        ("9.0;8.0+PTX", [86], (80, 90)),
        ("80, 120 10.0", [], (80, 100, 120)),
    ],
)
def test_architectures(setting, present, expected):
    assert choose_architectures(setting, present) == expected


@pytest.mark.parametrize(
    "setting, message", [("Hopper", "got 'Hopper'"), ("6.1", "sm_70 or newer")]
)
def test_bad_architectures(setting, message):
    with pytest.raises(BuildError, match=message):
        choose_architectures(setting, [])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_architectures_come_from_paddles_gpus(monkeypatch):
    monkeypatch.delenv("PADDLE_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    assert find_target().description.endswith("(CPU, sm_86, sm_90)")


def test_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(
        BuildError, match=r"need nvcc, which was not found under CUDA_HOME.*toolkit"
    ):
        find_cuda([90])


def test_newest_architecture_is_also_embedded_as_ptx(tmp_path):
    assert "-gencode=arch=compute_90,code=compute_90" in Cuda(tmp_path, "", (80, 90)).command()


@pytest.mark.parametrize(
    "version, architectures, built",
    [
        ("release 12.6", (80, 90), True),
        ("release 12.6", (80,), False),
        ("release 11.8", (90,), False),
    ],
)
def test_hopper_kernel_is_built_only_where_it_can_be(tmp_path, version, architectures, built):
    toolchain = Toolchain(("c++",), "", Cuda(tmp_path, version, architectures))
    commands = map(toolchain.command, toolchain.kernel_sources(EXTENSIONS["paddle_bwd_ops"]))
    assert sum("-gencode=arch=compute_90a,code=sm_90a" in command for command in commands) == built


def test_cutlass_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    source = [SOURCE_ROOT / "paddle_bwd_ops/attention_sm80.cu"]
    assert cutlass_flags([SOURCE_ROOT / "common/cpu.cc"], tmp_path) == []
    with pytest.raises(
        BuildError, match="Install them first: pip install --no-deps nvidia-cutlass"
    ):
        cutlass_flags(source, tmp_path)
    assert not any((tmp_path / "cutlass").iterdir())

    installed = tmp_path / f"nvidia_cutlass-{CUTLASS_VERSION}.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: nvidia-cutlass\nVersion: {CUTLASS_VERSION}\n")
    importlib.invalidate_caches()
    assert cutlass_flags(source, tmp_path) == [f"-I{tmp_path}/cutlass_library/source/include"]


@pytest.mark.slow
def test_build_for_an_older_gpu_runs_from_ptx_without_bfloat16(gpu, checkout):
    finish(checkout.start_install(PADDLE_CUDA_ARCH_LIST="7.5"))
    finish(checkout.start("-c", USE_FAST_LN))
    program = USE_FAST_LN.replace("ones([4])", "ones([4]).astype('bfloat16')")
    assert "were built for sm_75" in finish(checkout.start("-c", program), succeeds=False)


def test_kernels_include_no_framework():
    sources = [s for extension in EXTENSIONS.values() for s in extension.kernel_sources(cuda=True)]
    for path in with_headers(sources):
        assert not re.search(r'#include [<"](paddle/|pybind|torch|Python)', path.read_text()), path
