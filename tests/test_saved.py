"""What earlier releases stored (see saved/make.py) loads, and gives what it gave then."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from tests.saved import make
from tests.support import assert_close

FOLDERS = sorted(Path(make.__file__).parent.glob("paddle-*"))
OWN = next(folder for folder in FOLDERS if folder.name[7] == paddle.__version__[0])


@pytest.fixture(autouse=True)
def extensions(cpu):
    pk.register_operators()


def test_one_call_lets_a_new_process_load_an_exported_model():
    program = """
import sys, numpy, paddle, paddle_kernels
paddle.set_device("cpu")
paddle_kernels.register_operators()
model, arrays = paddle.jit.load(sys.argv[1]), numpy.load(sys.argv[1] + ".npz")
model.eval()
results = model(*(paddle.to_tensor(arrays[key]) for key in arrays if key.startswith("input")))
assert numpy.allclose(results[0].numpy(), arrays["result0"], atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program, OWN / "paddle_kernels_softmax"], check=True)


@pytest.mark.parametrize("name", make.DIFFERENTIABLE | make.OTHERS)
def test_graph(name):
    """A differentiable operator's graph holds its gradient operator too."""
    arrays = np.load(OWN / f"{name}.npz")
    inputs = [paddle.to_tensor(arrays[key]) for key in arrays if key.startswith("input")]
    expected = [arrays[key] for key in arrays if key.startswith("result")]
    model = paddle.jit.load(str(OWN / name))
    model.eval()
    for pair in zip(model(*inputs), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", make.LAYERS)
def test_state_dict(folder, name):
    layer, arrays = make.LAYERS[name](), np.load(folder / f"{name}.npz")
    assert layer.set_state_dict(paddle.load(str(folder / f"{name}.pdparams"))) == ([], [])
    assert_close(layer(paddle.to_tensor(arrays["x"])), arrays["y"])
