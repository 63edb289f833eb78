"""Runs each case that takes distributed tensors on two ranks, with its activations sharded."""

import numpy as np
import paddle
from paddle import distributed

from paddle_kernels.cases.case import Role
from tests.operators import CASES, cotangents_for, names, problem, results_of
from tests.support import assert_close, tensors


def whole(tensor):
    if not tensor.is_dist():
        return tensor
    if all(placement.is_replicated() for placement in tensor.placements):
        return tensor._local_value()
    return distributed.reshard(
        tensor, tensor.process_mesh, [distributed.Replicate()]
    )._local_value()


def shard(tensor, mesh, axis=None):
    placement = distributed.Replicate() if axis is None else distributed.Shard(axis)
    sharded = distributed.shard_tensor(tensor, mesh, [placement])
    sharded.stop_gradient = tensor.stop_gradient  # Paddle 2.6 ignores that argument.
    return sharded


def compare_sharded(case, inputs, rng, mesh, axes):
    """`axes` gives the sharded axis of each input that is distributed, or None to replicate it."""
    cotangents = cotangents_for(case, inputs, rng)
    expected, arguments = results_of(case, inputs, cotangents), tensors(inputs)
    arguments |= {name: shard(arguments[name], mesh, axis) for name, axis in axes.items()}
    given = [shard(cotangent.tensor(), mesh) for cotangent in cotangents]
    actual = results_of(case, inputs, given, arguments=arguments)
    for key, result in actual.items():
        assert_close(whole(result), expected[key], f"{case.name}, {axes}: {key}")
    return actual


def main():
    paddle.set_device("cpu")
    distributed.init_parallel_env()
    mesh, rng = distributed.ProcessMesh([0, 1], ["x"]), np.random.default_rng(0)
    for case in (case for case in CASES if case.takes_distributed):
        inputs = problem(case, rng, (4, 8, 6), "first")
        activations = names(inputs, lambda value: value.role is Role.ACTIVATION)
        for axis in range(3):
            axes = dict.fromkeys(names(inputs)) | dict.fromkeys(activations, axis)
            results = compare_sharded(case, inputs, rng, mesh, axes)
            if case.differentiable and axis == 0:  # The rows are not gathered.
                assert results["output 0"]._local_value().shape[0] == 2, case.name


if __name__ == "__main__":
    main()
