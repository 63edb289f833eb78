"""A patched block of experts against the model's own code, under Paddle's corrections."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_kernels as pk
from tests.model_checks import assert_same_passes, layers_named
from tests.models import generate, logits_of, train
from tests.patched_models import EACH_WITH_EXPERTS, WITH_EXPERTS, assert_same_model, twins
from tests.support import as_list, assert_close, to_numpy
from tests.test_patch_user_code import BEFORE_OR_AFTER, changed_twins, hook, with_adapters, wrap

HAS_GATES = "deepseek_v2+experts" in WITH_EXPERTS
NEEDS_GATES = pytest.mark.skipif(not HAS_GATES, reason="needs PaddleNLP 3.0.0b4")
EACH_WITH_GATE = pytest.mark.parametrize("family", ["qwen2_moe+experts", "deepseek_v2+experts"])
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}


def blocks_of(model):
    return [layer for layer in model.sublayers() if "experts" in layer._sub_layers]


def assert_same_in_both_modes(ours, plain, ids):
    for mode in ("train", "eval"):
        getattr(ours, mode)(), getattr(plain, mode)()
        assert_same_model(ours, plain, ids)


@EACH_WITH_EXPERTS
def test_same_results_and_state(cpu, rng, ids, calls, family):
    ours, plain = twins(family, rng)
    before = dict(ours.state_dict())
    patched = pk.patch(ours)
    assert len(patched.moe) == 2 and not patched.left_alone
    assert "2 blocks of experts" in str(patched)
    assert [*map(id, before.values())] == [*map(id, ours.state_dict().values())]
    assert_same_in_both_modes(ours, plain, ids())
    assert calls["moe"] == 4
    pk.unpatch(ours)
    assert not pk.patch(ours, moe=False).moe
    assert_same_model(ours, plain, ids())
    assert calls["moe"] == 4


@EACH_WITH_EXPERTS
def test_trains_and_generates_without_the_corrections(cpu, rng, ids, corrections, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    expected = generate(plain, ids())[0].tolist(), train(plain, ids(), 10, 0.01)
    corrections.close()
    assert generate(ours, ids())[0].tolist() == expected[0]
    losses = train(ours, ids(), 10, 0.01)
    np.testing.assert_allclose(losses, expected[1], rtol=2e-4, equal_nan=False)
    assert losses[-1] < losses[0]


@EACH_WITH_EXPERTS
def test_fp32_on_the_gpu_is_left_to_the_model(gpu, rng, ids, calls, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    assert_same_model(ours, plain, ids())
    assert not calls["moe"]


def test_a_bf16_mixtral_trains_and_generates(gpu, rng, ids, calls):
    ours, plain = twins("mixtral+experts", rng)
    ours = paddle.amp.decorate(ours, level="O2", dtype="bfloat16")
    pk.patch(ours)
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        assert generate(ours, ids())[0].shape == generate(plain, ids())[0].shape
        losses = train(ours, ids(), 10, 0.01)
    np.testing.assert_allclose(losses, train(plain, ids(), 10, 0.01), rtol=0.05, equal_nan=False)
    assert losses[-1] < losses[0] and calls["moe"] > 20


@EACH_WITH_EXPERTS
def test_the_gradient_is_the_derivative(cpu, rng, corrections, family):
    """Unlike the comparisons, this does not rest on the corrections."""
    corrections.close()
    model = twins(family, rng)[0]
    pk.patch(model)
    model.eval()
    x, step, weights = (paddle.to_tensor(rng.standard_normal((2, 5, 32), "float32")) for _ in "xsw")

    def total(x):
        return (as_list(blocks_of(model)[0](x))[0] * weights).sum()

    slope = float(total(x + 1e-3 * step) - total(x - 1e-3 * step)) / 2e-3
    x.stop_gradient = False
    (gradient,) = paddle.grad(total(x), x)
    assert abs(float((gradient * step).sum()) - slope) < 2e-3 * float(gradient.norm())


@NEEDS_GATES
@pytest.mark.parametrize("family", ["deepseek_v2+experts"])
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"seq_aux": False, "n_shared_experts": None},
        {"num_experts_per_tok": 1, "scoring_func": "sigmoid"},
        {"aux_loss_alpha": 0.0, "hidden_act": "gelu"},
        GROUPS | {"topk_method": "group_limited_greedy"},
        GROUPS | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ],
    ids=["batch loss", "one", "gelu", "groups", "bias"],
)
def test_deepseeks_routing(cpu, rng, ids, calls, family, normalizes, settings):
    ours, plain = twins(family, rng, norm_topk_prob=normalizes, **settings)
    for name, parameter in ours.named_parameters():
        if name.endswith("e_score_correction_bias"):
            parameter.set_value(rng.uniform(0, 0.5, 8).astype("float32"))
    plain.set_state_dict(ours.state_dict())
    pk.patch(ours)
    assert_same_in_both_modes(ours, plain, ids())
    assert calls["moe"] == 4


@pytest.mark.parametrize("family", ["qwen2_moe+experts"])
@pytest.mark.parametrize("setting", ["norm_topk_prob", "fuse_attention_ffn"])
def test_qwens_settings(cpu, rng, ids, calls, family, setting):
    ours, plain = twins(family, rng, **{setting: True})
    pk.patch(ours)
    assert_same_in_both_modes(ours, plain, ids())
    assert calls["moe"] == 4


@pytest.mark.parametrize("family", ["mixtral+experts", "jamba+experts", "qwen2_moe+experts"])
def test_what_a_block_returns_for_the_router_loss(cpu, rng, family):
    ours, plain = twins(family, rng)
    pk.patch(ours)
    x = paddle.to_tensor(rng.standard_normal((2, 9, 32), "float32"))
    assert_same_passes(ours, plain, lambda model: blocks_of(model)[0](x)[1].reshape([-1]))


@pytest.mark.parametrize("family", ["mixtral+experts", "jamba+experts"])
@pytest.mark.parametrize("fuses_loss", [False, True])
def test_the_loss_includes_the_routers(cpu, rng, ids, family, fuses_loss):
    ours, plain = twins(family, rng, router_aux_loss_coef=1.0)
    pk.patch(ours, loss=fuses_loss)
    inputs = {"input_ids": ids(), "labels": ids(), "return_dict": True}
    assert_same_passes(ours, plain, lambda m: m(**inputs, output_router_logits=True).loss)


@EACH_WITH_EXPERTS
def test_an_idle_expert_gets_zeros(cpu, rng, family):
    model = twins(family, rng)[0]
    pk.patch(model)
    block = blocks_of(model)[0]
    as_list(block(paddle.to_tensor(rng.standard_normal((1, 1, 32), "float32"))))[0].sum().backward()
    is_used = [all(to_numpy(p.grad).any() for p in e.parameters()) for e in block.experts]
    is_idle = [not any(to_numpy(p.grad).any() for p in e.parameters()) for e in block.experts]
    assert (sum(is_used), sum(is_idle)) == (2, len(block.experts) - 2)


@EACH_WITH_EXPERTS
@BEFORE_OR_AFTER
@pytest.mark.parametrize("observe", [hook, wrap])
def test_a_hook_on_one_expert(cpu, rng, ids, calls, family, patches_first, observe):
    def change(model):
        observe(blocks_of(model)[0].experts[1])

    ours, plain = changed_twins(family, rng, patches_first, change)
    assert_same_model(ours, plain, ids())
    assert calls["moe"] == 1
    pk.unpatch(ours)
    assert "alone: an expert has a hook, or a forward of its own" in str(pk.patch(ours))


@EACH_WITH_EXPERTS
@BEFORE_OR_AFTER
@pytest.mark.parametrize("target, served", [("up_proj|w3", 0), ("q_proj|q_b_proj|in_proj", 2)])
def test_lora(cpu, rng, ids, calls, family, patches_first, target, served):
    ours, plain = changed_twins(family, rng, patches_first, lambda m: with_adapters(m, target))
    assert_same_model(ours, plain, ids())
    assert calls["moe"] == served


@pytest.mark.parametrize("family", ["mixtral+experts", "jamba+experts"])
def test_a_linear_router_is_called(cpu, rng, ids, calls, family):
    def change(model):
        for router in layers_named(model, ".gate", ".router"):
            hook(router)

    assert_same_model(*changed_twins(family, rng, True, change), ids())
    assert calls["moe"] == 2


def add_bias(block):
    linear = block.experts[0].sublayers(include_self=False)[0]
    linear.bias = linear.create_parameter([linear.weight.shape[1]], is_bias=True)
    linear.bias.set_value(paddle.ones_like(linear.bias))


def halve_scores(block):
    block.gate.gate_score_func = lambda logits: nn.functional.softmax(logits) / 2


@NEEDS_GATES
@EACH_WITH_GATE
@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda block: hook(block.gate), "its gate has a hook"),
        (halve_scores, "its gate_score_func has been replaced"),
        (lambda block: setattr(block.gate, "scoring_func", "tanh"), "its gate scores with tanh"),
        (add_bias, "an expert's linear layer is not plain"),
    ],
    ids=["hook", "method", "tanh", "bias"],
)
def test_what_is_left_alone(cpu, rng, ids, calls, family, change, reason):
    ours, plain = twins(family, rng)
    change(blocks_of(ours)[0]), change(blocks_of(plain)[0])
    (given,) = pk.patch(ours).left_alone["moe"].values()
    assert given.startswith(reason)
    assert_same_model(ours, plain, ids())
    assert calls["moe"] == 1


@NEEDS_GATES
@EACH_WITH_GATE
def test_remote_experts_and_dropped_tokens_are_left_alone(cpu, rng, family):
    model = twins(family, rng)[0]
    first, second = blocks_of(model)
    first.experts[1], second.gate.drop_tokens = None, True
    reasons = ["its experts are spread over several ranks", "its gate drops tokens"]
    assert [*pk.patch(model).left_alone["moe"].values()] == reasons


@EACH_WITH_EXPERTS
@BEFORE_OR_AFTER
def test_quantized_experts(cpu, rng, ids, calls, family, patches_first):
    def change(model):
        skip = ["lm_head", "gate", "router", "shared_expert_gate", "mamba"]
        pk.quantize(model, 4, 32, skip, zero_point=True, progress=False)

    ours, plain = changed_twins(family, rng, patches_first, change)
    assert_same_model(ours, plain, ids())
    assert calls["moe"] == 2
    assert generate(ours, ids())[0].tolist() == generate(plain, ids())[0].tolist()


@pytest.mark.parametrize("family", ["mixtral+experts"])
@pytest.mark.parametrize("skipped", ["experts.1", "w3"])
def test_experts_that_are_quantized_in_part(cpu, rng, ids, family, skipped):
    ours, plain = twins(family, rng)
    for model in (ours, plain):
        pk.quantize(model, 8, None, ["lm_head", "gate", skipped], progress=False)
    assert "alike" in str(pk.patch(ours))
    assert_close(logits_of(ours, ids()), logits_of(plain, ids()), tolerance=2e-4)
