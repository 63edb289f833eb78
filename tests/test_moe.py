"""What the generic tests leave out: lists and quantised weights, ties, and bad routing."""

import ctypes
from dataclasses import replace

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from benchmarks.structs import read_structs
from paddle_kernels._runtime.loading import native
from tests.comparison import compare
from tests.operators import BY_NAME, changed, cotangents_for, dtypes_of, problem, results_of
from tests.support import Input, assert_close, assert_equal, held_bytes, tensors, to_numpy

WEIGHTS = {"grouped_matmul": ("weights",), "moe_mlp": ("gate", "up", "down")}
EACH_PRODUCT = pytest.mark.parametrize("case", [*map(BY_NAME.get, WEIGHTS)], ids=[*WEIGHTS])
MLP, GROUPED = BY_NAME["moe_mlp"], BY_NAME["grouped_matmul"]


def weights_in(case, inputs):
    return [name for name in WEIGHTS[case.name] if inputs[name] is not None]


def as_lists(case, inputs, **fields):
    """A leaf for each expert."""
    return {
        name: [replace(inputs[name], values=own, **fields).tensor() for own in inputs[name].values]
        for name in weights_in(case, inputs)
    }


def mlp_problem(rng, tokens, hidden, width, count, k):
    dtype = dtypes_of(MLP)[0]

    def normal(*shape):
        return Input(rng.standard_normal(shape) / shape[-2] ** (0.5 * (len(shape) == 3)), dtype)

    experts = Input(rng.integers(count, size=(tokens, k)), "int32", frozen=True)
    weights = {"gate": normal(count, hidden, width), "up": normal(count, hidden, width)}
    routing = {"experts": experts, "shares": normal(tokens, k)}
    return {"x": normal(tokens, hidden), **routing, **weights, "down": normal(count, width, hidden)}


def route(logits, k, bias=None, **options):
    given = [None if v is None else Input(np.array(v, float)).tensor() for v in (logits, bias)]
    experts, shares = pk.moe_route(given[0], k, bias=given[1], **options)
    assert (experts.dtype, shares.dtype) == (paddle.int32, paddle.float32)
    return experts.tolist(), to_numpy(shares)


def test_routing_by_hand(device):
    logits = np.log([4, 1, 3, 3, 5, 4])
    assert route(logits, 5)[0] == [4, 0, 5, 2, 3]  # Of equals, the lower index.
    np.testing.assert_allclose(route(logits, 2)[1], [5 / 20, 4 / 20], 1e-6)
    np.testing.assert_allclose(route(logits, 2, normalize=True)[1], [5 / 9, 4 / 9], 1e-6)
    np.testing.assert_allclose(route(logits, 2, scoring="sigmoid")[1], [5 / 6, 4 / 5], 1e-6)
    experts, shares = route(logits, 1, [0, 1, 0, 0, 0, 0])
    assert experts == [1] and shares == pytest.approx([1 / 20])
    # The first group has the better expert, and the second the better two.
    assert route(logits, 4, groups=3, top_groups=2)[0] == [4, 0, 5, 1]
    assert route(logits, 4, [0] * 6, groups=3, top_groups=2)[0] == [4, 5, 2, 3]
    assert route([0, -200, -1, -1], 2, groups=2, top_groups=1)[0] == [0, 1]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("options", [{}, {"groups": 8, "top_groups": 2}], ids=["all", "groups"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_any_logits_give_distinct_experts(device, rng, scoring, options, has_bias):
    logits = rng.choice([np.nan, np.inf, -np.inf, 0, 1, 3e38], (60, 64))
    logits[:6] = np.array([np.nan, np.inf, -np.inf, 0, 3e38, -3e38])[:, None]
    bias = rng.choice([np.nan, np.inf, -np.inf, 0], 64) if has_bias else None
    for experts in route(logits, 16, bias, scoring=scoring, **options)[0]:
        assert len(set(experts) & set(range(64))) == 16


def test_1024_experts(device, rng):
    logits = rng.permuted(np.tile(np.arange(1024) / 256, (7, 1)), axis=1)
    assert route(logits, 100)[0] == np.argsort(-logits)[:, :100].tolist()
    inputs = mlp_problem(rng, 40, 8, 4, 1024, 3)
    compare(MLP, inputs, rng)
    arguments = tensors(inputs)
    assert_equal(pk.moe_mlp(**arguments | as_lists(MLP, inputs)), pk.moe_mlp(**arguments))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"k": 7}, "k must be from 0 to the 6 experts, got 7"),
        ({"scoring": "tanh"}, "scoring must be"),
        ({"groups": 2}, "groups and top_groups must both"),
        ({"groups": 4, "top_groups": 1}, "groups must divide the 6 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups must be from 1 to 2"),
        ({"groups": 6, "top_groups": 1}, "k must be at most the 1 experts of the top groups"),
    ],
)
def test_bad_routing_options(cpu, options, message):
    with pytest.raises(ValueError, match=f"moe_route: {message}"):
        pk.moe_route(paddle.ones([2, 6]), **{"k": 2} | options)


@pytest.mark.parametrize("lanes", ["4", "8", "16"])
def test_sizes_beyond_a_tile(product_kernel, rng, monkeypatch, lanes):
    monkeypatch.setenv("PADDLE_KERNELS_VECTOR_FLOATS", lanes)
    inputs = mlp_problem(rng, 200, 263, 300, 3, 2)
    inputs["experts"].values[:130, 0] = 1
    compare(MLP, inputs, rng)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("has_up", [True, False])
@pytest.mark.parametrize("sizes", [(700, 264, 328, 3, 2), (900, 520, 72, 70, 3)], ids=str)
def test_aligned_sizes_with_many_tiles(gpu, rng, sizes, has_up, layout):
    inputs = mlp_problem(rng, *sizes)
    inputs["experts"].values[:400, 0] = 1
    if not has_up:
        both = np.concatenate([inputs["gate"].values, inputs["up"].values], -1)
        inputs.update(gate=replace(inputs["gate"], values=both), up=None)
    for name in weights_in(MLP, inputs):
        inputs[name].layout = layout
    compare(MLP, inputs, rng)


@EACH_PRODUCT
@pytest.mark.parametrize("variant", [0, 1, 2])
@pytest.mark.parametrize("layout", ["first", "last", "mixed"])
def test_lists_give_the_bits_of_a_stack(device, rng, case, variant, layout):
    inputs = problem(case, rng, variant=variant)
    cotangents = cotangents_for(case, inputs, rng)
    expected = results_of(case, inputs, cotangents)
    lists = as_lists(case, inputs, layout=layout.replace("mixed", "last+gaps"))
    for name, own in as_lists(case, inputs).items() if layout == "mixed" else ():
        lists[name][-1] = own[-1]
    arguments = tensors(inputs) | lists
    y = case.function(**arguments)
    y.backward(cotangents[0].tensor())
    assert_equal(y, expected["output 0"])
    assert_equal(arguments["x"].grad, expected["gradient of x"])
    for name, own in lists.items():
        gradients = np.stack([to_numpy(matrix.grad) for matrix in own])
        assert np.array_equal(gradients, to_numpy(expected[f"gradient of {name}"])), name


def test_a_list_with_frozen_shared_and_changed_matrices(device, rng):
    inputs = mlp_problem(rng, 20, 8, 4, 3, 2)
    inputs["gate"].values[2] = inputs["gate"].values[1]
    cotangents = cotangents_for(MLP, inputs, rng)
    expected = to_numpy(results_of(MLP, inputs, cotangents)["gradient of gate"])
    arguments = tensors(inputs) | as_lists(MLP, inputs)
    frozen, shared, _ = arguments["gate"]
    arguments["gate"][2], frozen.stop_gradient = shared, True
    y = pk.moe_mlp(**arguments)
    y.backward(cotangents[0].tensor(), retain_graph=True)
    assert frozen.grad is None
    assert_close(shared.grad, expected[1] + expected[2])
    with paddle.no_grad():
        arguments["down"][2].scale_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_lists_in_a_graph(cpu, rng):
    inputs = mlp_problem(rng, 20, 8, 4, 3, 2)
    arguments, names = tensors(inputs) | as_lists(MLP, inputs), list(inputs)

    def function(x, experts, shares, gate, up, down):
        return pk.moe_mlp(x, experts, shares, gate, up, down)

    given = [*map(arguments.get, names)]
    graph = paddle.jit.to_static(function, full_graph=True)
    assert_equal(graph(*given), function(*given))


def quantized(matrices, bits, group_size, rng):
    """With zero points and an order for every other expert."""
    result = []
    for index, matrix in enumerate(matrices):
        weight = pk.quantize_weight(matrix.detach(), bits, group_size, zero_point=index % 2 == 0)
        order = paddle.to_tensor(rng.permutation(matrix.shape[0]).astype("int32"))
        result.append(replace(weight, order=order) if index % 2 == 0 else weight)
    return result


@EACH_PRODUCT
@pytest.mark.parametrize("variant", [0, 1, 2])
@pytest.mark.parametrize("bits, group_size", [(4, 32), (4, 128), (8, None), (8, 64)])
def test_quantized_weights(product_kernel, rng, case, variant, bits, group_size):
    inputs = problem(case, rng, (2, 150, 90), variant=variant)
    lists = {n: quantized(own, bits, group_size, rng) for n, own in as_lists(case, inputs).items()}
    compare(case, inputs | lists, rng)


@pytest.mark.parametrize("tokens", [7, 9, 100, 400])
@pytest.mark.parametrize("bits, group_size", [(4, 32), (4, 128), (8, None)])
@pytest.mark.parametrize("form", ["plain", "with orders", "without up"])
def test_aligned_quantized_weights(gpu, rng, tokens, bits, group_size, form):
    inputs = mlp_problem(rng, tokens, 272, 400, 5, 2)
    inputs["experts"].values[: tokens // 2] = 1
    if form == "without up":
        inputs.update(gate=mlp_problem(rng, 1, 272, 800, 5, 2)["gate"], up=None)
    for name, own in as_lists(MLP, inputs).items():
        weights = quantized(own, bits, group_size, rng)
        inputs[name] = (
            weights if form == "with orders" else [replace(w, order=None) for w in weights]
        )
    compare(MLP, inputs, rng)
    ends = Input(np.array([0, 1, 1, tokens - 2, tokens]), "int32", frozen=True)
    grouped = {"x": inputs["x"], "weights": inputs["gate"], "ends": ends, "activation": "gelu"}
    bias = rng.standard_normal((5, inputs["gate"][0].shape[1]))
    compare(GROUPED, grouped | {"bias": Input(bias)}, rng)


@pytest.mark.parametrize("bits, group_size", [(4, 32), (4, 128), (8, None)])
@pytest.mark.parametrize("has_up", [True, False])
@pytest.mark.parametrize("width", [64, 448])
@pytest.mark.parametrize("experts", [5, 16])
def test_decoding_with_quantized_weights(gpu, rng, bits, group_size, has_up, width, experts):
    """With no backward to follow, Hopper's first product applies the gate."""
    inputs = mlp_problem(rng, 24, 272, width, experts, 2)
    inputs["experts"].values[:12] = 1
    if not has_up:
        inputs.update(gate=mlp_problem(rng, 1, 272, 2 * width, experts, 2)["gate"], up=None)
    for name, own in as_lists(MLP, inputs).items():
        inputs[name] = [
            pk.quantize_weight(w.detach(), bits, group_size, rng.random() < 0.5) for w in own
        ]
    inferring = changed(inputs, ["x", "shares"], frozen=True)
    compare(MLP, inferring, rng)
    assert_equal(*(MLP.function(**tensors(given)) for given in (inputs, inferring)))


def test_bad_lists(cpu, rng):
    inputs = mlp_problem(rng, 5, 8, 4, 3, 2)
    arguments = tensors(inputs) | as_lists(MLP, inputs)
    gate, up = arguments["gate"], arguments["up"]
    int4, int8 = (quantized(gate, bits, 32, rng) for bits in (4, 8))
    for changes, error, message in [
        ({"gate": []}, ValueError, "gate must have at least one expert"),
        ({"up": up[:2]}, ValueError, "up must have 3 experts, got 2"),
        ({"up": [*up[:2], up[2].T]}, ValueError, r"up\[2\] must have shape \[8, 4\], got \[4, 8\]"),
        ({"up": [*up[:2], up[2].astype("float16")]}, ValueError, r"up\[2\] must be float32"),
        ({"up": [*up[:2], None]}, TypeError, "up must hold only tensors or .* NoneType and Tensor"),
        ({"gate": int4}, ValueError, "gate and up must both be quantised"),
        ({"gate": int4, "up": [*int4[:2], int8[2]]}, ValueError, r"up\[2\] must have the bits"),
        ({"down": int4}, ValueError, r"down\[0\] must have shape \[8, 8\]"),
        ({"activation": "tanh"}, ValueError, "activation must be"),
    ]:
        with pytest.raises(error, match=f"moe_mlp: {message}"):
            pk.moe_mlp(**arguments | changes)
    int4[0].scales.stop_gradient = False
    with pytest.raises(NotImplementedError, match="no gradient for the scales of gate"):
        pk.moe_mlp(**arguments | {"gate": int4, "up": int8})


def dirty_the_allocator():
    return [paddle.full([1 << size], np.nan) for size in range(4, 21) for _ in range(4)]


@pytest.mark.parametrize("used", [[0, 2], []], ids=["some", "none"])
def test_what_is_idle_or_skipped_is_never_read_and_gets_zeros(device, rng, used):
    inputs = mlp_problem(rng, 50, 24, 16, 4, 2)
    experts = inputs["experts"].values
    experts[~np.isin(experts, used)] = experts[0] = -1
    idle, is_unused = [e for e in range(4) if e not in used], (experts == -1).all(1)
    inputs["shares"].values[experts == -1] = inputs["x"].values[is_unused] = np.nan
    for name in WEIGHTS["moe_mlp"]:
        inputs[name].values[idle] = np.nan
    cotangents = cotangents_for(MLP, inputs, rng)
    dirty_the_allocator()
    results = {key: to_numpy(r) for key, r in results_of(MLP, inputs, cotangents).items()}
    assert all(np.isfinite(result).all() for result in results.values())
    assert (
        not results["output 0"][is_unused].any() and not results["gradient of x"][is_unused].any()
    )
    assert not results["gradient of shares"][experts == -1].any()
    assert not any(results[f"gradient of {name}"][idle].any() for name in WEIGHTS["moe_mlp"])


@pytest.mark.parametrize("ends", [[0, 30, 30, 50], [0, 0, 0, 0]], ids=str)
def test_rows_after_the_last_end(device, rng, ends):
    inputs = changed(problem(GROUPED, rng), ["ends"], values=np.array(ends))
    inputs["x"].values[ends[-1] :] = inputs["weights"].values[::2] = np.nan
    cotangents = cotangents_for(GROUPED, inputs, rng)
    dirty_the_allocator()
    for key, result in results_of(GROUPED, inputs, cotangents).items():
        values = to_numpy(result)
        unused = values[::2] if len(values) == len(ends) else values[ends[-1] :]
        assert np.isfinite(values).all() and not unused.any(), key


def test_ranks_that_keep_their_own_experts_add_up(device, rng):
    inputs = mlp_problem(rng, 30, 16, 8, 6, 3)
    experts, total = inputs["experts"].values, 0
    for first in (0, 3):
        own = np.where((experts >= first) & (experts < first + 3), experts - first, -1)
        part = changed(inputs, ["experts"], values=own)
        for name in WEIGHTS["moe_mlp"]:
            part = changed(part, [name], values=inputs[name].values[first : first + 3])
        total += to_numpy(pk.moe_mlp(**tensors(part)))
    assert_close(pk.moe_mlp(**tensors(inputs)), total)


@pytest.mark.parametrize("wrong", [4, -2, 2**32])
def test_an_expert_that_does_not_exist(device, rng, wrong):
    inputs = changed(mlp_problem(rng, 5, 8, 4, 4, 2), ["experts"], dtype="int64")
    inputs["experts"].values[3, 1] = wrong
    if device == "gpu":
        is_nan = np.isnan(to_numpy(pk.moe_mlp(**tensors(inputs))))
        assert is_nan[3].all() and is_nan.sum() == 8
        return
    with pytest.raises(ValueError, match=f"experts must be from -1 to 3, got {wrong}"):
        pk.moe_mlp(**tensors(inputs))


@pytest.mark.parametrize("ends", [[5, 4, 9, 9], [1, 2, 3, 81], [-1, 2, 3, 4]], ids=str)
def test_ends_out_of_order_or_range(device, rng, ends):
    arguments = tensors(changed(problem(GROUPED, rng), ["ends"], values=np.array(ends)))
    if device == "gpu":
        assert np.isnan(to_numpy(pk.grouped_matmul(**arguments))).all()
        return
    with pytest.raises(ValueError, match=r"ends\[\d\] must be from \d to 80"):
        pk.grouped_matmul(**arguments)


def test_the_kernels_give_nan_for_what_only_the_cpus_binding_refuses(cpu):
    types, library = read_structs(), ctypes.CDLL(native("moe").__file__)
    ones, y, workspace = np.ones(4, "float32"), np.zeros(2, "float32"), np.empty(1 << 28, "uint8")
    indices = np.array([9, 0], "int32")

    def tensor(array):
        return types["pk_tensor"](array.ctypes.data, 4 * (array is indices), (1, 0, 0, 0))

    weights = types["pk_experts"](tensor(ones))
    launch = types["pk_launch"](None, workspace.ctypes.data, workspace.size)
    given = {"x": tensor(ones), "y": tensor(y)}
    mlp = types["pk_moe_mlp_params"](2, 1, 1, 1, 1, **given, gate=weights, up=weights, down=weights)
    mlp.experts, mlp.shares = tensor(indices), tensor(ones)
    assert library.pk_moe_mlp_forward_cpu(ctypes.byref(mlp), ctypes.byref(launch)) == 0
    assert np.array_equal(y, [np.nan, 1], equal_nan=True)
    grouped = types["pk_grouped_matmul_params"](2, 2, 1, 1, **given, weights=weights)
    grouped.ends = tensor(indices)
    assert library.pk_grouped_forward_cpu(ctypes.byref(grouped), ctypes.byref(launch)) == 0
    assert np.isnan(y).all()


def test_the_backward_holds_two_sums_for_each_choice(device, rng):
    tokens, hidden, width, k = 512, 256, 128, 4
    arguments = tensors(mlp_problem(rng, tokens, hidden, width, 8, k))
    before = held_bytes()
    y = pk.moe_mlp(**arguments)
    assert held_bytes() - before < 1.05 * y.element_size() * tokens * (hidden + 2 * k * width)


def test_fp32_is_refused_on_the_gpu(gpu, rng):
    with pytest.raises(ValueError, match="use half precision or AMP"):
        pk.moe_mlp(**tensors(changed(mlp_problem(rng, 5, 8, 4, 4, 2), ["x"], dtype="float32")))
