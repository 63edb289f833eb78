"""One rank has the greater input, and the other the greater gradient."""

import paddle
from paddle import distributed

from paddle_kernels import fp8

if __name__ == "__main__":
    paddle.set_device("cpu")
    group = distributed.init_parallel_env()
    layer = fp8.Linear(4, 4, recipe="delayed", group=group)
    for _ in range(2):
        y = layer(paddle.full([3, 4], (2.0, 7.0)[group.rank]))
        y.backward(paddle.full([3, 4], (8.0, 1.0)[group.rank]))
    assert group.nranks == 2 and layer.fp8.scales_v1.tolist() == [448 / 7, 57344 / 8]
    distributed.barrier()
