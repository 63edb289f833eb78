"""setup_ops.py, run as users run it, on a copy of the checkout."""

import os
import shutil
import signal
import sys

import pytest

from paddle_kernels._runtime.loading import require
from paddle_kernels.builder.extensions import SOURCE_ROOT
from paddle_kernels.builder.install import install
from paddle_kernels.builder.process import LOCK_FILE, BuildError, run
from tests.checkout import USE_INNER, USE_TOY, finish


def test_paddle_follows_headers_and_reports_a_broken_binding(checkout):
    checkout.use_real_paddle()
    finish(checkout.start_install())
    before = checkout.installed()
    checkout.append("toy/methods.h", "#error a broken header\n")
    assert "#error a broken header" in finish(checkout.start_install(), succeeds=False)
    assert checkout.installed() == before


def test_rebuilds_only_what_changed(checkout):
    assert "This takes about 1 min" in finish(checkout.start_install())
    assert checkout.compiled() == ["architecture.cc", "binding.cc", "cpu.cc", "toy_cpu.cc"]
    (checkout.root / "build/.ninja_log").unlink()  # As another version of Ninja does.
    assert "compiling" not in finish(checkout.start_install())
    assert checkout.compiled() == []

    checkout.append("toy/methods.h", "// changed\n")
    finish(checkout.start("setup_ops.py", "build", "--only", "toy"))
    assert checkout.compiled() == ["architecture.cc", "binding.cc"]

    kernel = checkout.root / "toy/toy_cpu.cc"
    kernel.write_text(kernel.read_text().replace("42", "43"))
    finish(checkout.start("setup_ops.py", "build", "--only", "toy"))
    assert checkout.compiled() == ["architecture.cc", "toy_cpu.cc"]

    # As when an archive is unpacked over the checkout.
    kernel.write_text(kernel.read_text().replace("43", "44"))
    os.utime(kernel, (1, 1))
    finish(checkout.start_install())
    # From the checkout, whose toy folder must not shadow the module, and without build/.
    shutil.rmtree(checkout.root / "build")
    assert f"44 {checkout.site}" in finish(checkout.start("-c", USE_TOY))


def test_failures_keep_the_install_and_others_stay(checkout):
    finish(checkout.start_install("inner"))
    assert not (checkout.site / "toy").exists()
    before = checkout.installed()
    for name, text, message in [
        ("toy/binding.cc", "#error a broken binding\n", "#error a broken binding"),
        ("toy/toy_cpu.cc", "#error a broken kernel\n", "#error a broken kernel"),
        ("toy/module.py", "raise ImportError('a broken module')\n", "a broken module"),
    ]:
        original = (checkout.root / name).read_text()
        checkout.append(name, text)
        output = finish(checkout.start_install(), succeeds=False)
        assert message in output and "error: " in output
        assert checkout.installed() == before
        (checkout.root / name).write_text(original)

    # An extension that was not asked for is replaced only if its sources have changed.
    assert "Also replacing" not in finish(checkout.start_install())
    assert checkout.run_outside("-c", USE_INNER, CXX="no-compiler").endswith("42\n")
    checkout.append("inner/binding.cc", "// changed\n")
    assert "Also replacing inner" in finish(checkout.start_install())
    record = next(checkout.site.glob("*.dist-info/RECORD")).read_text()
    listed = {checkout.site / line.split(",")[0] for line in record.splitlines()}
    assert listed == set(checkout.installed())


def test_damage_is_named_and_reinstalling_mends_it(checkout):
    finish(checkout.start_install("toy", "inner"))
    os.truncate(checkout.site / "toy/_native.so", 5000)
    os.truncate(checkout.site / "paddle_kernels/_ext/inner/_native.json", 0)
    for name, program in (("toy", USE_TOY), ("inner", USE_INNER)):
        output = checkout.run_outside("-c", program, succeeds=False)
        assert f"ImportError: {name} is damaged" in output
    assert [status["state"] for status in checkout.report().values()] == ["damaged"] * 2

    build = checkout.root / "build"
    for pattern in ("toy-*.so", "inner-*.json", "toy_cpu-*.o"):
        os.truncate(next(build.glob(pattern)), 0)
    os.truncate(next(checkout.site.glob("*.dist-info/RECORD")), 0)
    assert "Also replacing inner" in finish(checkout.start_install())
    assert checkout.run_outside("-c", f"{USE_TOY}; {USE_INNER}").endswith("42\n")


def test_killed_build_then_several_at_once(checkout):
    process = checkout.start_install()
    checkout.wait_until_compiling(process, "toy_cpu.cc")
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, succeeds=False)

    outputs = [finish(process) for process in [checkout.start_install() for _ in range(3)]]
    assert sum("linking toy" in output for output in outputs) == 1
    assert "42" in checkout.run_outside("-c", USE_TOY)


def test_keeps_another_packages_folder(tmp_path):
    (tmp_path / "mamba_ssm_paddle").mkdir()
    with pytest.raises(BuildError, match="mamba_ssm_paddle belongs to another package"):
        install({}, tmp_path, tmp_path / "build", on_path=False)
    assert {path.name for path in tmp_path.iterdir()} <= {"mamba_ssm_paddle", "build", LOCK_FILE}
    assert not any((tmp_path / "mamba_ssm_paddle").iterdir())


def test_keeps_a_package_named_like_an_inner_extension(tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/py.typed").touch()
    for _ in range(2):
        install({}, tmp_path, tmp_path / "build", on_path=False)
    assert (tmp_path / "loss/py.typed").exists()


def test_failed_final_import_undoes_the_install(tmp_path, monkeypatch):
    site, other = tmp_path / "site", tmp_path / "other"
    for folder in (site, other):
        install({}, folder, tmp_path / "build", on_path=False)
    (site / "paddle_kernels" / "marker").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(other), str(site)]))
    with pytest.raises(BuildError, match="paddle_kernels is shadowed by"):
        install({}, site, tmp_path / "build", on_path=True)
    assert (site / "paddle_kernels" / "marker").exists()
    assert {path.name for path in site.iterdir()} == {path.name for path in other.iterdir()}


def test_missing_extension_says_how_to_install_it(tmp_path, monkeypatch):
    (tmp_path / "only_sources").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("only_sources", "no_such_folder"):
        with pytest.raises(ImportError, match=f"setup_ops.py install --only {name}"):
            require(name)


@pytest.mark.slow
def test_build_for_an_older_gpu_runs_from_ptx_without_bfloat16(gpu, tmp_path):
    env = os.environ | {"PADDLE_CUDA_ARCH_LIST": "7.5"}
    options = ["install", "--only", "fast_ln", "--target", tmp_path]
    run([sys.executable, SOURCE_ROOT / "setup_ops.py", *options], "installing", env=env)
    program = """
import fast_ln, paddle, sys
y = fast_ln.fast_rms_norm(paddle.full([1, 4], 3.0), paddle.ones([4]).astype(sys.argv[1]), 0.0)[0]
assert y.numpy().round(5).tolist() == [[1, 1, 1, 1]]
"""
    run([sys.executable, "-c", program, "float32"], "fp32", tmp_path)
    with pytest.raises(BuildError, match="were built for sm_75"):
        run([sys.executable, "-c", program, "bfloat16"], "bf16", tmp_path)
