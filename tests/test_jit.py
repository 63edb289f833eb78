"""Compiling on first use, and refusing a build for another Paddle."""

import json
import os
import signal
import time

import pytest

import paddle_kernels as pk
from tests.checkout import USE_FAST_LN, finish

TOLD = "paddle_kernels: compiling fast_ln for Paddle"


def report_of(checkout):
    process = checkout.start("-m", "paddle_kernels", "report", "--json", cwd=checkout.site.parent)
    output = finish(process)
    report = json.loads(output[output.index("{\n") :])
    return {status["name"]: status for status in report["extensions"]}


def test_first_use_compiles_once_after_a_killed_build(checkout):
    finish(checkout.start("setup_ops.py", "install", "--jit", "--target", checkout.site))
    outside = {"cwd": checkout.site.parent}
    checkout.root.rename(checkout.root.with_name("gone"))
    # What PaddleNLP imports for every model.
    program = "from mamba_ssm_paddle.ops import causal_conv1d_interface, selective_scan_interface"
    finish(checkout.start("-c", program, **outside))
    assert report_of(checkout)["fast_ln"]["state"] == "on first use"
    assert checkout.compiled() == []

    process = checkout.start("-c", USE_FAST_LN, **outside)
    while "norm_cpu.cc" not in checkout.log.read_text():
        assert process.poll() is None, finish(process)
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGKILL)  # Its compilers run on.
    finish(process, succeeds=False)
    checkout.compiled()

    ranks = [
        checkout.start("-c", USE_FAST_LN, PADDLE_TRAINER_ID=str(rank), **outside)
        for rank in range(8)
    ]
    assert ["paddle_kernels:" in finish(process) for process in ranks] == [True] + [False] * 7
    compiled = checkout.compiled()
    assert "binding.cc" in compiled and len(compiled) == len(set(compiled))
    assert report_of(checkout)["fast_ln"]["state"] == "cached"
    assert TOLD not in finish(checkout.start("-c", USE_FAST_LN, **outside))

    # The key covers the flags, the compiler and the sources.
    with (checkout.site / "paddle_kernels/_sources/common/cpu.cc").open("a") as source:
        for change in ({"CXXFLAGS": "-O1"}, {"CXX": "g++"}):
            before, checkout.env = checkout.env, checkout.env | change
            assert report_of(checkout)["fast_ln"]["state"] == "on first use"
            checkout.env = before
        source.write("// changed\n")
    assert report_of(checkout)["fast_ln"]["state"] == "on first use"


def test_load_compiles_what_is_not_installed_through_ccache(checkout, environment, tmp_path):
    ccache = tmp_path / "bin" / "ccache"
    ccache.parent.mkdir()
    ccache.write_text('#!/bin/sh\necho "$@" >> "$0.log"\nexec "$@"\n')
    ccache.chmod(0o755)
    program = """
import paddle, paddle_kernels
assert paddle_kernels.load("fused_softmax") is paddle_kernels.load("fused_softmax")
assert paddle_kernels.scaled_masked_softmax(paddle.ones([4])).tolist() == [0.25] * 4
"""
    checkout.python = environment
    output = finish(checkout.start("-c", program, PATH=f"{ccache.parent}:{os.environ['PATH']}"))
    assert "compiling fused_softmax" in output
    assert "softmax_cpu.cc" in ccache.with_suffix(".log").read_text()


def test_load_names_the_extensions():
    with pytest.raises(ValueError, match=r"load: name must be one of .*fused_ln.*got 'norm'"):
        pk.load("norm")


def test_build_for_another_paddle_is_refused_then_rebuilt(checkout, environment):
    checkout.python = environment
    finish(checkout.start_install())
    outside = {"cwd": checkout.site.parent}
    library, path = (checkout.site / "fast_ln" / name for name in ("_native.so", "_native.json"))
    record = json.loads(path.read_text())
    record["runtime"]["paddle"] = "2.5.1"
    path.write_text(json.dumps(record))
    library.write_text("Loading this would fail in another way.")

    output = finish(checkout.start("-c", USE_FAST_LN, **outside), succeeds=False)
    assert "ImportError: fast_ln was built for Paddle 2.5.1" in output
    assert output.endswith("Run: python -m paddle_kernels rebuild\n")
    status = report_of(checkout)["fast_ln"]
    assert (status["state"], status["fix"]) == ("incompatible", "python -m paddle_kernels rebuild")

    finish(checkout.start("-m", "paddle_kernels", "rebuild", **outside))
    assert str(checkout.site) in finish(checkout.start("-c", USE_FAST_LN, **outside))
