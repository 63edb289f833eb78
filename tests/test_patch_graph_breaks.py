"""Patched, quantised and FP8 models under `to_static` with graph breaks."""

import paddle
import pytest

import paddle_kernels as pk
from benchmarks.expert_corrections import corrected_paddle
from paddle_kernels import fp8
from tests.graph_breaks import NEEDS_GRAPH_BREAKS, in_new_process, with_breaks
from tests.model_checks import assert_same_passes
from tests.models import logits_of
from tests.patched_models import EACH_MODEL, twins, without_head

pytestmark = NEEDS_GRAPH_BREAKS

CHANGES = {
    "patch": lambda _: None,
    "quantize": lambda model: pk.quantize(model, 4, 32, progress=False),
    "fp8": fp8.convert,
}


def compare_model(family, change, rng):
    """Without the head, on which PaddleNLP's own code fails."""
    ours, eager = map(without_head, twins(family, rng, use_cache=False))
    for model in (ours, eager):
        pk.patch(model)
        CHANGES[change](model)
    ids = paddle.to_tensor(rng.integers(3, 30, (2, 17)))
    with corrected_paddle():
        assert_same_passes(with_breaks(ours), eager, lambda model: logits_of(model, ids))


@EACH_MODEL
@pytest.mark.parametrize("change", CHANGES)
def test_models(rng, family, change):
    in_new_process(compare_model, family, change, rng)
