import os
import socket
import subprocess
import sys

import numpy as np
import paddle
import pytest

from paddle_kernels.builder.extensions import SOURCE_ROOT
from tests import data_parallel, sharded, shared_amax, split_vocabulary
from tests.operators import EACH_CASE, changed, names, problem, trained


def run_script(script, folder, ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launch = ["-m", "paddle.distributed.launch", "--nproc_per_node", str(ranks)]
    launch += ["--master", master, "--host", "127.0.0.1"]
    # To CUDA this names no GPU. The launcher would take an empty list for one GPU.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "all", "PADDLE_DISTRI_BACKEND": "gloo"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    # Paddle 3's libuv store can abort rank 0 while it exits, after the script has finished.
    env["FLAGS_tcp_store_using_libuv"] = "false"
    env["PYTHONPATH"] = os.pathsep.join([str(SOURCE_ROOT), *sys.path])
    command = [sys.executable, *(launch if ranks > 1 else []), script.__file__, folder]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=300, start_new_session=True)


@EACH_CASE
def test_replicated_tensors_work_or_are_refused(cpu, rng, case):
    inputs, mesh = problem(case, rng, layout="first"), paddle.distributed.ProcessMesh([0], ["x"])
    for replicated in [names(inputs), *([name] for name in names(inputs))]:
        axes = dict.fromkeys(replicated)
        if case.takes_distributed:
            sharded.compare_sharded(case, inputs, rng, mesh, axes)
            with paddle.no_grad():
                sharded.compare_sharded(
                    case, changed(inputs, trained(inputs), frozen=True), rng, mesh, axes
                )
            continue
        with pytest.raises(
            NotImplementedError, match="must be a dense tensor, got a distributed one"
        ):
            sharded.compare_sharded(case, inputs, rng, mesh, axes)


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 takes no SPMD rules")
def test_norms_keep_their_rows_sharded(tmp_path):
    run_script(sharded, tmp_path, 2)


def test_loss_with_the_vocabulary_split(tmp_path):
    run_script(split_vocabulary, tmp_path, 2)


def test_fp8_takes_the_greatest_amax_of_the_ranks(tmp_path):
    run_script(shared_amax, tmp_path, 2)


def test_two_processes_train_as_one_does(tmp_path):
    for ranks in (1, 2):
        run_script(data_parallel, tmp_path, ranks)
    alone, *ranks = (np.load(tmp_path / f"{name}.npz") for name in ("0-of-1", "0-of-2", "1-of-2"))
    for key, change in alone.items():
        assert np.abs(change).max() > 0, key
        assert np.array_equal(ranks[0][key], ranks[1][key]), key
        assert np.abs(ranks[0][key] - change).max() <= 1e-3 * np.abs(change).max() + 1e-6, key
