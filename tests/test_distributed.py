import os
import socket
import subprocess
import sys

import numpy as np

from tests import data_parallel


def test_two_processes_train_as_one_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launch = ["-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    launch += ["--master", master, "--host", "127.0.0.1"]
    # To CUDA this names no GPU. The launcher would take an empty list for one GPU.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "all", "PADDLE_DISTRI_BACKEND": "gloo"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    for launcher in ([], launch):
        command = [sys.executable, *launcher, data_parallel.__file__, tmp_path]
        subprocess.run(
            command, cwd=tmp_path, env=env, check=True, timeout=300, start_new_session=True
        )
    alone, *ranks = (np.load(tmp_path / f"{name}.npz") for name in ("0-of-1", "0-of-2", "1-of-2"))
    for key, change in alone.items():
        assert np.abs(change).max() > 0, key
        assert np.array_equal(ranks[0][key], ranks[1][key]), key
        assert np.abs(ranks[0][key] - change).max() <= 1e-3 * np.abs(change).max() + 1e-6, key
