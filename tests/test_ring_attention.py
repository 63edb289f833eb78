"""Ring attention: each rank holds chunks r and 2n - 1 - r of a sequence cut into 2n."""

import os
import subprocess
import sys
import zlib  # noqa: F401  Before PaddleNLP, for Paddle 2.6.
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_bwd_ops as ops
import paddle_kernels as pk
from tests.attention_case import Attention, no_seed
from tests.support import Input, assert_close, to_numpy

RANKS, CHUNK = 3, 72


def tokens_of(rank):
    return np.concatenate([np.arange(CHUNK) + c * CHUNK for c in (rank, 2 * RANKS - 1 - rank)])


def local(value, rank, axis=1):
    return Input(value.values.take(tokens_of(rank), axis), value.dtype, frozen=True).tensor()


def whole_case(rng, dtype, causal):
    case = Attention(rng, dtype, 2 * RANKS * CHUNK, 2 * RANKS * CHUNK, size=64)
    return case.solve(causal & (case.i < case.j))


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_sum_to_the_whole(device, rng, causal):
    case = whole_case(rng, "float16", causal)
    totals = [np.zeros_like(expected) for expected in case.expected]
    for rank, source in np.ndindex(RANKS, RANKS):
        rows = slice(CHUNK if causal and source > rank else 0, None)
        keys = slice(0, CHUNK if causal and source < rank else None)
        q, out, dout = (local(value, rank)[:, rows] for value in (case.q, case.out, case.dout))
        k, v = (local(value, source)[:, keys] for value in (case.k, case.v))
        lse = local(case.lse, rank, axis=2)[:, :, rows]
        diagonal = causal and source == rank
        block = ops.flash_attn_bwd(q, k, v, out, lse, no_seed(), None, dout, 0.0, diagonal)
        places = (tokens_of(rank)[rows], tokens_of(source)[keys], tokens_of(source)[keys])
        for total, gradient, place in zip(totals, block, places, strict=True):
            total[:, place] += to_numpy(gradient)
    case.check([Input(total, "float16").tensor() for total in totals])


@pytest.mark.parametrize("causal", [False, True])
def test_paddlenlps_backward(cpu, rng, causal, monkeypatch):
    ring = pytest.importorskip("paddlenlp.transformers.ring_flash_attention")
    case = whole_case(rng, "float32", causal)
    dk, dv = (np.zeros_like(expected) for expected in case.expected[1:])

    class Neighbours:
        """Plays the other ranks: hands out their keys in turn, and collects their gradients."""

        def __init__(self, group, *_):
            self.rank, self.reads, self.additions = group.rank, 0, 0

        def get_buffers(self):
            source, self.reads = (self.rank - self.reads) % RANKS, self.reads + 1
            return local(case.k, source), local(case.v, source)

        def add_to_buffers(self, key, value):
            source, self.additions = (self.rank - self.additions) % RANKS, self.additions + 1
            for total, part in ((dk, key), (dv, value)):
                total[:, tokens_of(source)[: part.shape[1]]] += to_numpy(part)

        send_recv = wait = staticmethod(lambda: None)

    monkeypatch.setattr(ring, "RingCommunicator", Neighbours)
    monkeypatch.setattr(paddle.device, "synchronize", lambda: None)
    pk.enable_ring_attention()
    for rank in range(RANKS):
        given = [local(value, rank) for value in (case.dout, case.q, case.k, case.v, case.out)]
        group, lse = SimpleNamespace(rank=rank, world_size=RANKS), local(case.lse, rank, axis=2)
        dq, _, _ = ring.balanced_ring_flash_attention_bwd_func(
            group, *given, lse, no_seed(), None, 0.0, causal
        )
        assert_close(dq, case.expected[0][:, tokens_of(rank)])
    for total, expected in zip((dk, dv), case.expected[1:], strict=True):
        assert_close(Input(total).tensor(), expected)
    assert not sys.modules["paddlenlp.utils.import_utils"].is_paddlenlp_ops_available()


def run_in(folder, program):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, check=True)


@pytest.fixture
def beside_paddlenlp_ops(tmp_path):
    """A folder with a paddlenlp_ops that, like the real one, registers flash_attn_bwd."""
    (tmp_path / "paddlenlp_ops.py").write_text(
        "import paddle_bwd_ops\n"
        "paddle_bwd_ops._native.flash_attn_bwd.register_as('flash_attn_bwd')\n"
        "flash_attn_bwd = get_output = 'theirs'\n"
    )
    return tmp_path


def test_installed_paddlenlp_ops_is_kept(cpu, beside_paddlenlp_ops):
    program = """
import paddle_bwd_ops, paddle_kernels
paddle_kernels.enable_ring_attention()
from paddlenlp_ops import flash_attn_bwd, get_output
assert flash_attn_bwd is paddle_bwd_ops.flash_attn_bwd and get_output == "theirs"
"""
    run_in(beside_paddlenlp_ops, program)


def test_graph_saved_under_the_former_name(cpu, rng, beside_paddlenlp_ops, monkeypatch):
    class Backward(paddle.nn.Layer):
        def forward(self, q, lse):
            return ops.flash_attn_bwd(
                q, q, q, q, lse, paddle.zeros([2], "int64"), None, q, 0.0, True
            )

    shapes = (1, 5, 2, 8), (1, 2, 5)
    q, lse = (Input(rng.standard_normal(shape), frozen=True).tensor() for shape in shapes)
    model, path = Backward(), beside_paddlenlp_ops / "model"
    model.eval()
    np.savez(path, q=q.numpy(), lse=lse.numpy(), dq=model(q, lse)[0].numpy())
    monkeypatch.setattr(ops._native.flash_attn_bwd, "name", "flash_attn_bwd")
    specs = [paddle.static.InputSpec(shape, stop_gradient=True) for shape in shapes]
    paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(path))
    program = f"""
import numpy, paddle, paddle_bwd_ops
MIGRATION
data = numpy.load("{path}.npz")
dq = paddle.jit.load("{path}")(paddle.to_tensor(data["q"]), paddle.to_tensor(data["lse"]))[0]
assert numpy.array_equal(dq.numpy(), data["dq"])
"""
    migration = "paddle_bwd_ops.register_former_name()"
    run_in(beside_paddlenlp_ops, program.replace("MIGRATION", migration))
    (beside_paddlenlp_ops / "paddlenlp_ops.py").unlink()
    run_in(beside_paddlenlp_ops, program.replace("MIGRATION", ""))
