"""Trains a model that uses every differentiable function, on this process's share of a batch."""

import sys

import numpy as np
import paddle
from paddle import distributed, nn

import paddle_kernels as pk


class Everything(nn.Layer):
    def __init__(self):
        super().__init__()
        self.project, self.norms = nn.Linear(8, 16), nn.LayerList([pk.RMSNorm(8), pk.LayerNorm(8)])
        shapes = [(8, 4), (10, 8), (8, 2), (8, 8), (8, 4), (8, 4)]
        self.weights = nn.ParameterList(self.create_parameter(shape) for shape in shapes)

    def forward(self, x):
        conv, x_proj, delta_proj, out_proj, rates, selection = self.weights
        xz = self.project(self.norms[1](x)).transpose([0, 2, 1])
        mixed = pk.mamba_inner_fn(xz, conv, None, x_proj, delta_proj, out_proj, None, -rates.exp())
        u = pk.causal_conv1d_fn(self.norms[0](mixed, x)[0].transpose([0, 2, 1]), conv)
        y = pk.selective_scan_fn(u, u, -rates.exp(), selection, selection, delta_softplus=True)
        angles = paddle.arange(32.0).astype("float32").reshape([8, 4])
        y = pk.rotary_embedding(y.unsqueeze(2), angles, layout="bshd")
        y = pk.rotary_embedding_cached(y, angles.cos(), angles.sin(), layout="bshd").squeeze(2)
        y = y + pk.flash_attention(*[y.unsqueeze(2)] * 3, causal=True).squeeze(2)
        labels, hidden = (
            paddle.zeros(y.shape[:2], "int64"),
            pk.swiglu(y[..., :8], pk.geglu(y, y)[..., 4:]),
        )
        losses = pk.cross_entropy(y, labels) + pk.linear_cross_entropy(hidden, out_proj, labels)
        weights = pk.scaled_causal_softmax(y) * pk.scaled_masked_softmax(y, y > 1)
        return weights.square().mean() + losses / 1000


def main(folder):
    paddle.set_device("cpu")
    paddle.seed(0)
    model = trained = Everything()
    start = [parameter.numpy().copy() for parameter in model.parameters()]
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if ranks > 1:
        distributed.init_parallel_env()
        trained = paddle.DataParallel(model)
    optimizer = paddle.optimizer.SGD(10.0, parameters=model.parameters())
    for batch in np.random.default_rng(0).standard_normal((5, 4, 12, 8), "float32"):
        trained(paddle.to_tensor(batch[rank::ranks])).backward()
        optimizer.step()
        optimizer.clear_grad()
    changes = (p.numpy() - first for p, first in zip(model.parameters(), start, strict=True))
    np.savez(f"{folder}/{rank}-of-{ranks}", *changes)


if __name__ == "__main__":
    main(sys.argv[1])
