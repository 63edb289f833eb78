"""Which compilers, architectures and flags a build chooses."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from paddle_kernels.builder import extensions
from paddle_kernels.builder.build import link_step, paddles_toolchain, record_for
from paddle_kernels.builder.extensions import EXTENSIONS, SOURCE_ROOT, Extension
from paddle_kernels.builder.process import LOCK_FILE, BuildError
from paddle_kernels.builder.toolchain import (
    Toolchain,
    choose_architectures,
    find_toolchain,
    keep_servable,
)
from paddle_kernels.builder.tools import provide

NEEDS_NVCC = pytest.mark.skipif(
    not (shutil.which("nvcc") or os.getenv("CUDA_HOME")), reason="needs nvcc"
)


def toolchain_for(*architectures, release=12.6):
    return Toolchain(["nvcc"], ["c++"], "", release, architectures)


def planned(extension, toolchain):
    commands = toolchain.commands(extension)
    return {s.name: " ".join(command) for s, command in commands if s.suffix == ".cu"}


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
def test_warnings_of_a_build(paddle_cuda, warns):
    toolchain = toolchain_for(75, 90)
    others = list(toolchain.warnings(EXTENSIONS.values(), paddle_cuda))
    for name in ("paddle_bwd_ops", "flash_attention", "weight_only", "moe"):
        assert others.pop(0).startswith(f"sm_75 is dropped for {name}")
    assert others.pop(0) == "sm_75 is dropped for fp8, whose kernels need sm_89"
    assert others.pop(0).startswith("sm_75 is dropped for mamba2")
    assert ["toolkit is CUDA 12.6, but Paddle was built with 11.8" in w for w in others] == [
        True
    ] * warns
    assert record_for(EXTENSIONS["paddle_bwd_ops"], toolchain).architectures == [90]
    assert record_for(EXTENSIONS["fused_ln"], toolchain).architectures == [75, 90]


@NEEDS_NVCC
def test_architectures_come_from_paddles_gpus(monkeypatch):
    monkeypatch.delenv("PADDLE_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    assert paddles_toolchain().architectures == (86, 90)


def test_no_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(
        BuildError, match=r"need nvcc, which was not found under CUDA_HOME.*toolkit"
    ):
        find_toolchain([90])


@NEEDS_NVCC
def test_toolkits_folders_are_found():
    folders = find_toolchain([80]).folders
    assert any(Path(folder, "cuda_runtime.h").exists() for folder in folders["include"])
    assert any(Path(folder, "libcudart.so").exists() for folder in folders["lib"])


@NEEDS_NVCC
@pytest.mark.parametrize("setting", ["{}", "env {} -pipe"])
def test_cxx_is_nvccs_host_compiler(tmp_path, monkeypatch, setting):
    compiler = tmp_path / "g++-11"
    compiler.symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", setting.format(compiler))
    command = find_toolchain([80]).driver
    assert command[command.index("-ccbin") + 1] == str(compiler)


@pytest.mark.parametrize(
    "architectures, expected",
    [
        ((75,), {"cast.cu": ["75"], "gemm_sm89.cu": ["89"]}),
        ((80, 120), {"cast.cu": ["80", "120"], "gemm_sm89.cu": ["120"]}),
        ((80, 90), {"cast.cu": ["80", "90"], "gemm_sm89.cu": ["90"], "gemm_sm90a.cu": ["90a"]}),
    ],
)
def test_architectures_belong_to_the_source(tmp_path, monkeypatch, architectures, expected):
    monkeypatch.setattr(extensions, "SOURCE_ROOT", tmp_path)
    (tmp_path / "gemm").mkdir()
    for name in ("cast.cu", "gemm_sm89.cu", "gemm_sm90a.cu"):
        (tmp_path / "gemm" / name).touch()
    toolchain = toolchain_for(*architectures)
    commands = planned(Extension("gemm", "gemm"), toolchain)
    assert {name: re.findall(r"code=sm_(\w+)", text) for name, text in commands.items()} == expected
    assert f"code=compute_{architectures[-1]}" in commands["cast.cu"]  # PTX, for newer GPUs.
    assert all(f"-DPK_WGMMA={'gemm_sm90a.cu' in commands:d}" in text for text in commands.values())
    assert planned(Extension("moe", "moe", kernels="gemm"), toolchain) == commands


@pytest.mark.parametrize("release, wgmma, clusters", [(11.8, 0, 0), (12.0, 1, 0), (12.1, 1, 1)])
def test_what_a_toolkit_lacks_is_left_out_and_recorded(release, wgmma, clusters):
    toolchain, attention = toolchain_for(80, 90, release=release), EXTENSIONS["paddle_bwd_ops"]
    commands, left_out = (
        planned(attention, toolchain),
        " ".join(record_for(attention, toolchain).left_out),
    )
    assert ("backward_sm90a.cu" in commands) == ("for Hopper" not in left_out) == wgmma
    assert f"-DPK_CLUSTERS={clusters}" in commands["backward_cuda.cu"]
    assert ("clusters" not in left_out) == clusters
    assert not toolchain_for(80, release=release).left_out()


def test_bindings_serve_every_architecture(tmp_path):
    links = [link_step(EXTENSIONS["fused_ln"], toolchain_for(sm), tmp_path) for sm in (75, 90)]
    assert links[0].product != links[1].product
    assert "binding" in links[0].inputs[-1].product == links[1].inputs[-1].product


def test_tool_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(BuildError, match="Install it first: pip install --no-deps headers==2"):
        provide("headers==2", "include", tmp_path)
    assert [path.name for path in (tmp_path / "tools").iterdir()] == [LOCK_FILE]

    for folder in ("headers-2.dist-info", "include"):
        (tmp_path / folder).mkdir()
    (tmp_path / "headers-2.dist-info/METADATA").write_text("Name: headers\nVersion: 2\n")
    importlib.invalidate_caches()
    assert provide("headers==2", "include", tmp_path) == tmp_path / "include"


@pytest.mark.parametrize(
    "capabilities, variant", [("8.0", "cu126"), ("9.0 12.0", "cu129"), ("10.0", "cu129")]
)
def test_setup_chooses_paddle_by_compute_capability(tmp_path, capabilities, variant):
    programs = {
        "nvidia-smi": f"printf '%s\\n' {capabilities}",
        "python": 'echo "$@"; [ "$3" != show ]',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "VIRTUAL_ENV": str(tmp_path)}
    command = ["bash", SOURCE_ROOT / "scripts/setup", "requirements/example.txt"]
    assert f"/stable/{variant}/" in subprocess.check_output(command, env=environment, text=True)


def test_kernels_include_no_framework():
    for path in {file for extension in EXTENSIONS.values() for file in extension.files()}:
        if "binding" not in str(path.relative_to(SOURCE_ROOT)):
            framework = r'#include [<"](paddle/|pybind|torch|Python|.*binding)'
            assert not re.search(framework, path.read_text()), path
