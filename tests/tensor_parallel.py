"""Each rank holds half of every layer, and compares a patched model with its twin."""

import numpy as np
import paddle
from paddle.distributed import fleet

if __name__ == "__main__":
    import paddle_kernels as pk
    from tests.model_checks import assert_same_passes
    from tests.models import logits_of
    from tests.patched_models import ATTENDING, twins, without_head

    paddle.set_device("cpu")
    # All of Paddle's Gloo groups exchange addresses under the same keys, so in making a second one
    # a rank can read its peer's old address. The first group serves wherever fleet wants both.
    both, new_group = paddle.distributed.init_parallel_env(), paddle.distributed.new_group
    paddle.distributed.new_group = lambda ranks, **_: both if len(ranks) > 1 else new_group(ranks)
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    # Paddle's split layers need these two, which it has only for the GPU.
    backend = type(both.process_group)
    backend.all_reduce_on_calc_stream = lambda own, x, op: own.all_reduce(x, op, sync_op=True)
    paddle._C_ops.c_identity = lambda x, *_: x.clone()
    rank = paddle.distributed.get_rank()
    ids = paddle.to_tensor(np.random.default_rng(0).integers(3, 96, (2, 17)))
    split = {"tensor_parallel_degree": 2, "tensor_parallel_rank": rank, "vocab_size": 96}
    for family in ATTENDING:
        ours, plain = twins(family, np.random.default_rng(rank), **split)
        patched = pk.patch(ours, loss=True)
        assert patched.attention and "split over ranks" in patched.left_alone["loss"][""]
        assert_same_passes(ours, plain, lambda model: logits_of(without_head(model), ids))
    paddle.distributed.barrier()
