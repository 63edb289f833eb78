"""Compares the replay of a CUDA graph with an eager run."""

import paddle

from tests.support import as_list, assert_equal, gradients, random_like, tensors


def check_replay(function, make_inputs, rng):
    """Captures both passes on one set of inputs, and replays them on another."""
    from paddle.device.cuda.graphs import CUDAGraph

    def both_passes(arguments):
        outputs = as_list(function(**arguments))
        return [*outputs, *gradients(outputs, arguments, cotangents).values()]

    captured, fresh = tensors(make_inputs()), tensors(make_inputs())
    cotangents = [random_like(output, rng).tensor() for output in as_list(function(**fresh))]
    graph = CUDAGraph()
    graph.capture_begin()
    results = both_passes(captured)
    graph.capture_end()
    with paddle.no_grad():
        for key, tensor in captured.items():
            if isinstance(tensor, paddle.Tensor):
                paddle.assign(_in_memory_order(fresh[key]), _in_memory_order(tensor))
    graph.replay()
    paddle.device.synchronize()
    for pair in zip(results, both_passes(fresh), strict=True):
        assert_equal(*pair)
    graph.reset()


def _in_memory_order(tensor):
    """A contiguous view, which `assign` writes in place."""
    axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.strides[axis])
    return tensor.detach().transpose(axes)
