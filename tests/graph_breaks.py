"""Runs a check of `to_static` with graph breaks, from a translator that has seen nothing."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import paddle
import pytest

NEEDS_GRAPH_BREAKS = pytest.mark.skipif(paddle.__version__ < "3", reason="the default of Paddle 3")


def in_new_process(function, *arguments):
    """Paddle gives up translating code that earlier tests have used, which would hide faults."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.test_every_graph", "tests.patched_models"])
    with ProcessPoolExecutor(1, context, paddle.set_device, ("cpu",)) as pool:
        pool.submit(function, *arguments).result()


def with_breaks(function):
    return paddle.jit.to_static(function, full_graph=False)
