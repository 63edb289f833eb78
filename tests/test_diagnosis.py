"""python -m paddle_kernels report and check."""

import json
import subprocess
import sys
from dataclasses import replace

import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels.__main__ import main
from paddle_kernels.builder.extensions import EXTENSIONS
from paddle_kernels.builder.record import Record
from paddle_kernels.cases import all_cases
from paddle_kernels.diagnosis import check, report


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=None):
        monkeypatch.setattr(sys, "argv", ["paddle_kernels", *words])
        if status is None:
            main()
        else:
            with pytest.raises(SystemExit, match=status):
                main()
        return capsys.readouterr().out

    return run


def test_report(command):
    facts, text = json.loads(command("report", "--json")), command("report")
    assert facts["paddle"] == paddle.__version__ and facts["paddle"] in text
    assert [status["name"] for status in facts["extensions"]] == list(EXTENSIONS)
    for status in facts["extensions"]:
        assert (status["state"], status["reason"]) == ("installed", None)
        assert bool(status["architectures"]) == paddle.is_compiled_with_cuda()
        assert status["dtypes"]["cpu"] == ["float32", "float16", "bfloat16"]


def test_report_of_missing_extensions(command, monkeypatch):
    monkeypatch.setattr(report, "installed_folder", lambda name: None)
    assert "fix: python setup_ops.py install --only fused_ln" in command("report")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status = json.loads(command("report", "--json"))["extensions"][0]
    assert status["state"] == "not buildable" and "no-such-compiler" in status["reason"]
    assert status["fix"] == "Install g++, or set CXX."


def test_report_without_paddle(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    assert "fix: Install paddlepaddle or paddlepaddle-gpu first." in command("report")


@pytest.mark.parametrize(
    "name, built, present, dtypes, fix",
    [
        ("fused_ln", [80], [90], ["float32", "float16", "bfloat16"], None),
        ("fused_ln", [75, 80], [75], ["float32", "float16"], None),
        ("fused_ln", [75], [90], ["float32", "float16"], None),
        ("fused_ln", [90], [86], [], "PADDLE_CUDA_ARCH_LIST=8.6 python -m paddle_kernels rebuild"),
        ("paddle_bwd_ops", [80], [75], [], "use a GPU of sm_80 or newer"),
    ],
)
def test_what_a_gpu_can_run(monkeypatch, name, built, present, dtypes, fix):
    read = Record.of
    monkeypatch.setattr(Record, "of", lambda path: replace(read(path), architectures=built))
    status = report._status(EXTENSIONS[name], report.Runtime.current(), None, None, present)
    assert (status.dtypes["gpu"], status.fix) == (dtypes, fix)


def test_check_passes(device, command):
    count = len(all_cases())
    assert f"{count} of {count} operators agree" in command("check", "--device", device)


def test_check_passes_where_tf32_is_allowed(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    subprocess.run([sys.executable, "-m", "paddle_kernels", "check"], cwd=tmp_path, check=True)


NEEDING_SM80 = {"paddle_bwd_ops", "flash_attention", "weight_only", "moe", "mamba2"}


@pytest.mark.parametrize(
    "capability, left_out, skipped",
    [
        ((7, 5), [], {"fp8", *NEEDING_SM80}),
        ((8, 6), [], {"fp8"}),
        ((8, 9), ["products in FP8 (nvcc 12.4 or newer)"], {"fp8"}),
        ((9, 0), [], set()),
    ],
)
def test_check_skips_what_a_gpu_or_toolkit_is_too_old_for(
    monkeypatch, capsys, capability, left_out, skipped
):
    ran = set()
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(check, "_error", lambda case, *_: ran.add(case.extensions[0]) or 0.0)
    statuses = [
        {"name": n, "dtypes": {"gpu": ["float16"]}, "left_out": left_out} for n in EXTENSIONS
    ]
    assert check.check("gpu:0", statuses)
    assert {case.extensions[0] for case in all_cases()} - ran == skipped
    assert ("skipped: " in capsys.readouterr().out) == bool(skipped)


def test_check_covers_every_function():
    functions = {name for name in pk.__all__ if f"{name.removesuffix('_fn')}_ref" in pk.__all__}
    assert functions <= {case.name for case in all_cases()}


@pytest.mark.parametrize("factor", [1.001, float("nan"), None])
def test_check_fails_on_a_wrong_result_or_an_error(cpu, command, monkeypatch, factor):
    right = pk.scaled_causal_softmax
    monkeypatch.setattr(pk, "scaled_causal_softmax", lambda x, scale: right(x, scale * factor))
    lines = command("check", status="1").splitlines()
    assert [line.split()[0] for line in lines if "FAILED" in line] == ["scaled_causal_softmax"]


def test_check_on_no_such_device(command):
    command("check", "--device", "abacus", status="error: --device abacus")
