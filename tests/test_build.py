"""setup_ops.py, run as users run it, on a copy of the checkout."""

import importlib
import os
import re
import shutil
import signal
import sys
import time

import paddle
import pytest

from paddle_kernels._runtime.loading import require
from paddle_kernels.builder.build import Target, find_target
from paddle_kernels.builder.cache import with_headers
from paddle_kernels.builder.cutlass import CUTLASS_VERSION, cutlass_flags
from paddle_kernels.builder.extensions import EXTENSIONS, SOURCE_ROOT
from paddle_kernels.builder.install import install
from paddle_kernels.builder.process import BuildError
from paddle_kernels.builder.record import Runtime
from paddle_kernels.builder.toolchain import (
    Cuda,
    Toolchain,
    choose_architectures,
    find_cuda,
    keep_servable,
)
from tests.checkout import USE_FAST_LN, finish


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

    # An extension that was not asked for is replaced only if its sources have changed.
    assert "fast_ln" not in finish(checkout.start_install("fused_softmax"))
    checkout.append("fast_ln/module.py", "# changed\n")
    assert "Also replacing fast_ln" in finish(checkout.start_install("fused_softmax"))
    assert (checkout.site / "fast_ln/__init__.py").read_text().endswith("# changed\n")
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


def test_bad_architecture():
    with pytest.raises(BuildError, match="got 'Hopper'"):
        choose_architectures("Hopper", [])


@pytest.mark.parametrize(
    "wanted, kept, warnings",
    [
        ((80, 90), (80, 90), []),
        ((61, 80), (80,), ["sm_61 is dropped: the kernels need sm_70"]),
        ((70, 80, 120), (80,), ["sm_70 is dropped: this nvcc", "sm_120 is dropped: this nvcc"]),
        ((120,), (90,), ["sm_120 is dropped", "building for sm_90, whose PTX"]),
    ],
)
def test_architectures_that_cannot_be_served_are_dropped(wanted, kept, warnings):
    actual, told = keep_servable(wanted, [61, 75, 80, 90])
    assert actual == kept
    assert all(text.startswith(start) for text, start in zip(told, warnings, strict=True))


def test_no_architecture_left():
    with pytest.raises(BuildError, match=r"no architecture is left \(sm_61 is dropped"):
        keep_servable([61], [61, 80])


@pytest.mark.parametrize("paddle_cuda, warns", [("12.9", False), ("11.8", True)])
def test_warnings_of_a_build(tmp_path, paddle_cuda, warns):
    toolchain = Toolchain(("c++",), "", Cuda(tmp_path, "release 12.6, V12.6.85", (75, 90)))
    target = Target(Runtime("3.3.1", "", paddle_cuda, "3.11"), "", toolchain)
    dropped, *others = target.warnings(EXTENSIONS.values())
    assert dropped.startswith("sm_75 is dropped for paddle_bwd_ops")
    assert ["toolkit is CUDA 12.6, but Paddle was built with 11.8" in w for w in others] == [
        True
    ] * warns
    assert target.record(EXTENSIONS["paddle_bwd_ops"]).architectures == [90]
    assert target.record(EXTENSIONS["fused_ln"]).architectures == [75, 90]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_architectures_come_from_paddles_gpus(monkeypatch):
    monkeypatch.delenv("PADDLE_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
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
