"""Compiling on first use, and refusing a build for another Paddle."""

import json
import os
import signal

import pytest

import paddle_kernels as pk
from paddle_kernels.builder.extensions import SOURCE_ROOT
from paddle_kernels.builder.process import run
from tests.checkout import USE_INNER, USE_TOY, finish

TOLD = "paddle_kernels: compiling toy, once"


def test_first_use_compiles_once_after_a_killed_build(checkout):
    finish(checkout.start("setup_ops.py", "install", "--jit", "--target", checkout.site))
    outside = {"cwd": checkout.site.parent}
    checkout.root.rename(checkout.root.with_name("gone"))
    assert checkout.report()["toy"]["state"] == "on first use"
    assert checkout.compiled() == []

    process = checkout.start("-c", USE_TOY, **outside)
    checkout.wait_until_compiling(process, "toy_cpu.cc")
    os.kill(process.pid, signal.SIGKILL)  # Its compilers run on.
    ranks = [checkout.start("-c", USE_TOY, PADDLE_TRAINER_ID=str(r), **outside) for r in range(4)]
    outputs = [*map(finish, ranks)]
    finish(process, succeeds=False)
    assert [TOLD in output for output in outputs[1:]] == [False] * 3
    assert sum("linking toy" in output for output in outputs) == 1
    assert checkout.report()["toy"]["state"] == "cached"
    assert TOLD not in checkout.run_outside("-c", USE_TOY)

    next(checkout.cache.glob("toy-*/_native.so")).unlink()
    assert checkout.report()["toy"]["state"] == "damaged"
    assert TOLD in checkout.run_outside("-c", USE_TOY)

    # The key covers the flags, the compiler and the sources.
    for change in ({"CXXFLAGS": "-O1"}, {"CXX": "g++"}):
        before, checkout.env = checkout.env, checkout.env | change
        assert checkout.report()["toy"]["state"] == "on first use"
        checkout.env = before
    (checkout.site / "paddle_kernels/_sources/common/cpu/cpu.cc").write_text("// changed\n")
    assert checkout.report()["toy"]["state"] == "on first use"


def test_what_paddlenlp_imports_for_every_model_compiles_nothing(environment, tmp_path):
    run([environment, SOURCE_ROOT / "setup_ops.py", "install", "--jit"], "installing")
    program = "from mamba_ssm_paddle.ops import causal_conv1d_interface, selective_scan_interface"
    run([environment, "-c", program], "importing", tmp_path, os.environ | {"CXX": "no-compiler"})


def test_load_compiles_what_is_not_installed_through_ccache(checkout, environment, tmp_path):
    ccache = tmp_path / "bin" / "ccache"
    ccache.parent.mkdir()
    ccache.write_text('#!/bin/sh\necho "$@" >> "$0.log"\nexec "$@"\n')
    ccache.chmod(0o755)
    program = f"""{USE_INNER}
for name in ("toy", "inner"):
    assert paddle_kernels.load(name) is paddle_kernels.load(name)
"""
    checkout.python = environment
    output = finish(checkout.start("-c", program, PATH=f"{ccache.parent}:{os.environ['PATH']}"))
    assert TOLD in output and "42" in output
    assert "toy_cpu.cc" in ccache.with_suffix(".log").read_text()


def test_load_names_the_extensions():
    with pytest.raises(ValueError, match=r"load: name must be one of .*fused_ln.*got 'norm'"):
        pk.load("norm")


def test_build_for_another_paddle_is_refused_then_rebuilt(checkout, environment):
    checkout.python = environment
    finish(checkout.start_install())
    path = checkout.site / "toy/_native.json"
    record = json.loads(path.read_text())
    record["runtime"]["paddle"] = "2.5.1"
    path.write_text(json.dumps(record))

    output = checkout.run_outside("-c", USE_TOY, succeeds=False)
    assert "ImportError: toy was built for Paddle 2.5.1" in output
    assert output.endswith("Run: python -m paddle_kernels rebuild\n")
    status = checkout.report()["toy"]
    assert (status["state"], status["fix"]) == ("incompatible", "python -m paddle_kernels rebuild")

    checkout.run_outside("-m", "paddle_kernels", "rebuild")
    assert str(checkout.site) in checkout.run_outside("-c", USE_TOY)
