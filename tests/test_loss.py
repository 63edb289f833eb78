"""cross_entropy and linear_cross_entropy. The generic and random tests cover them too."""

import numpy as np
import paddle
import pytest

import paddle_kernels as pk
from paddle_kernels._runtime.loading import native
from paddle_kernels.loss import functions
from tests.comparison import compare, exact_results
from tests.operators import BY_NAME, changed, results_of
from tests.support import (
    DTYPES,
    Input,
    assert_close,
    assert_equal,
    check,
    peak_bytes,
    tensors,
    to_numpy,
)

ALONE, LINEAR = BY_NAME["cross_entropy"], BY_NAME["linear_cross_entropy"]
REDUCTIONS = ["mean", "sum", "none"]


def labels_for(rng, shape, vocabulary, ignored=0.3):
    labels = np.where(rng.random(shape) < ignored, -100, rng.integers(0, vocabulary, shape))
    return Input(labels, "int64", frozen=True)


def head(rng, tokens=300, hidden=24, vocabulary=200, dtype="float32", ignored=0.3):
    return {
        "x": Input(rng.standard_normal((tokens, hidden)), dtype),
        "weight": Input(rng.standard_normal((hidden, vocabulary)) / hidden**0.5, dtype),
        "labels": labels_for(rng, tokens, vocabulary, ignored),
    }


@pytest.fixture
def products(monkeypatch):
    """The multiplications in each matrix product."""
    sizes, matmul, add_product = [], paddle.matmul, native("loss").try_add_product

    def counting(a, b, transpose_a, transpose_b):
        result = matmul(a, b, transpose_a, transpose_b)
        sizes.append(np.prod(result.shape) * a.shape[0 if transpose_a else 1])
        return result

    def counting_added(sums, a, b):
        is_added = add_product(sums, a, b)
        sizes.append(is_added * np.prod(sums.shape) * len(a))
        return is_added

    monkeypatch.setattr(paddle, "matmul", counting)
    monkeypatch.setattr(native("loss"), "try_add_product", counting_added)
    return sizes


@pytest.fixture
def half_products(device, monkeypatch):
    """On the CPU too, the products take and give half precision, as the GPU's do."""
    if device == "gpu":
        return
    if paddle.__version__ < "3":
        pytest.skip("Paddle 2.6's casts on the CPU truncate")

    def in_fp32(function):
        def rounded(*given, **options):
            wide = (t.astype("float32") if isinstance(t, paddle.Tensor) else t for t in given)
            return function(*wide, **options).astype(given[0].dtype)

        return rounded

    monkeypatch.setattr(functions, "matmul_dtype", lambda x, wanted: wanted)
    monkeypatch.setattr(paddle, "matmul", in_fp32(paddle.matmul))
    for method in ("max", "min", "sum"):
        monkeypatch.setattr(paddle.Tensor, method, in_fp32(getattr(paddle.Tensor, method)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 7, 1024, 5001, 50257])
def test_any_vocabulary(device, rng, vocabulary, dtype):
    logits = Input(3 * rng.standard_normal((5, vocabulary)), dtype)
    compare(
        ALONE, {"logits": logits, "labels": labels_for(rng, 5, vocabulary), "reduction": "sum"}, rng
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_agrees_with_paddles_own(cpu, rng, smoothing):
    logits, labels = Input(rng.standard_normal((9, 11))), labels_for(rng, 9, 11, 0)
    target = np.eye(11)[labels.values] * (1 - smoothing) + smoothing / 11
    expected = paddle.nn.functional.cross_entropy(
        logits.exact(), paddle.to_tensor(target), soft_label=True
    )
    for function in (pk.cross_entropy, pk.cross_entropy_ref):
        assert_close(
            function(logits.tensor(), labels.tensor(), label_smoothing=smoothing), expected
        )


def test_extreme_logits(device):
    values = np.array([[1e4, 1e4 - 8, -np.inf], [-3e4, -3e4 - 500, -np.inf]])
    logits, labels = Input(values).tensor(), Input(np.array([0, 1]), "int32").tensor()
    losses = pk.cross_entropy(logits, labels, reduction="none")
    assert np.allclose(to_numpy(losses), [np.log1p(np.exp(-8)), 500], rtol=1e-3, atol=0)
    gradient = to_numpy(paddle.grad([losses], [logits])[0])
    assert np.allclose(gradient, [[0, 0, 0], [1, -1, 0]], atol=1e-3)


def test_shifted_logits_are_not_copied(device, rng):
    logits, labels = (
        Input(rng.standard_normal((4, 65, 1000))).tensor(),
        labels_for(rng, (4, 65), 1000),
    )
    shifted = logits[:, :-1], labels.tensor()[:, 1:]
    with peak_bytes() as peak:
        loss = pk.cross_entropy(*shifted)
    assert peak.value < 4 * 64 * 1000
    assert_equal(loss, pk.cross_entropy(*(tensor.clone() for tensor in shifted)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [0, 6])
def test_all_labels_ignored(device, rng, reduction, tokens):
    inputs = head(rng, tokens, ignored=1) | {"reduction": reduction}
    inputs["x"].values[:] = np.nan
    alone = {
        "logits": Input(np.full((tokens, 9), np.nan)),
        "labels": inputs["labels"],
        "reduction": reduction,
    }
    for case, given in ((LINEAR, inputs), (ALONE, alone)):
        ones = Input(np.ones(tokens if reduction == "none" else ()), frozen=True)
        for key, result in results_of(case, given, [ones]).items():
            assert (result is None and not tokens) or not to_numpy(result).any(), key


@pytest.mark.parametrize("label", [-1, 200, 2**32 + 3, -(2**63), 2**32 - 100])
def test_label_out_of_range_gives_nan(device, rng, label):
    inputs = head(rng, 3, ignored=0)
    inputs["labels"].values[1] = label
    x, weight, labels = tensors(inputs).values()
    for losses in (
        pk.linear_cross_entropy(x, weight, labels, reduction="none"),
        pk.cross_entropy(x @ weight, labels, reduction="none"),
    ):
        assert np.isnan(to_numpy(losses)).tolist() == [False, True, False]
        assert np.isnan(to_numpy(paddle.grad([losses], [x])[0])).all(1).tolist() == [
            False,
            True,
            False,
        ]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("chunk", [1, 128, 10**6])
def test_chunks(device, rng, reduction, transpose_y, chunk):
    inputs = head(rng, 30 if chunk == 1 else 500, 300) | {"bias": Input(rng.standard_normal(200))}
    if transpose_y:
        inputs["weight"] = Input(inputs["weight"].values.T)
    options = {"reduction": reduction, "transpose_y": transpose_y, "chunk_bytes": 800 * chunk}
    check(LINEAR.function, LINEAR.reference, inputs | options, rng)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("transpose_y", [False, True])
def test_vocabulary_beyond_shared_memory(device, rng, dtype, transpose_y):
    inputs = head(rng, 9, 4, 150001, dtype)
    if transpose_y:
        inputs["weight"] = Input(inputs["weight"].values.T, dtype)
    options = {"reduction": "sum", "transpose_y": transpose_y, "chunk_bytes": 1300000}
    compare(LINEAR, inputs | options, rng)


@pytest.mark.parametrize(
    "reduction, frozen, count",
    [
        ("mean", [], 3),
        ("sum", ["weight"], 2),
        ("none", ["weight"], 2),
        ("none", [], 4),
        ("mean", ["x"], 2),
        ("mean", ["x", "weight"], 1),
    ],
)
def test_only_the_products_that_are_needed(device, rng, products, reduction, frozen, count):
    inputs = changed(head(rng, ignored=0.6), frozen, frozen=True)
    loss = pk.linear_cross_entropy(**tensors(inputs), reduction=reduction, chunk_bytes=40000)
    if not loss.stop_gradient:
        loss.sum().backward()
    assert sum(products) == count * (inputs["labels"].values >= 0).sum() * 24 * 200


@pytest.mark.parametrize("layout", ["first", "last"])
def test_memory_is_a_chunk_and_the_gradients(device, rng, layout):
    inputs = changed(head(rng, 2048, 512, 4096, ignored=0), ["weight"], layout=layout)
    x, weight, labels = tensors(inputs).values()
    chunk, gradients = 4096 * 512 * 4, 4 * 512 * (2048 + 4096)
    with peak_bytes() as peak:
        loss = pk.linear_cross_entropy(x, weight, labels, chunk_bytes=chunk)
        paddle.grad([loss * 3], [x, weight])
    assert peak.value < gradients + 1.4 * chunk


def test_tied_weight_and_accumulated_steps(device, rng):
    def step(function):
        def two_batches(table, ids, labels):
            losses = [
                function(paddle.gather(table, own), table, labels, transpose_y=True) for own in ids
            ]
            return (losses[0] + losses[1]) / 2

        return two_batches

    inputs = {
        "table": Input(rng.standard_normal((50, 8)) / 2),
        "ids": labels_for(rng, (2, 40), 50, 0),
    }
    inputs["labels"] = labels_for(rng, 40, 50)
    check(step(pk.linear_cross_entropy), step(pk.linear_cross_entropy_ref), inputs, rng)


@pytest.mark.parametrize("dtype, loss_scale", [("bfloat16", 0.37), ("float16", 2.0**14)])
@pytest.mark.parametrize("chunk", [32, 128, 2048])
def test_error_in_half_precision(device, rng, request, dtype, loss_scale, chunk):
    """In fp16, most of these logits' gradients would underflow before the loss is scaled."""
    inputs = head(rng, 2048, 32, 4000, dtype, ignored=0)
    cotangents = [Input(np.array(loss_scale), frozen=True)]
    exact = exact_results(LINEAR, inputs, cotangents)
    request.getfixturevalue("half_products")
    ours = results_of(LINEAR, inputs | {"chunk_bytes": 8000 * chunk}, cotangents)

    x, weight = inputs["x"].values, inputs["weight"].values
    weights = np.exp(Input(x @ weight, dtype).values)
    weights /= weights.sum(1, keepdims=True)
    weights[np.arange(2048), inputs["labels"].values] -= 1
    dlogits = Input(weights * cotangents[0].values / 2048, dtype).values
    for key, unfused in {
        "gradient of x": dlogits @ weight.T,
        "gradient of weight": x.T @ dlogits,
    }.items():
        errors = [
            np.linalg.norm(g - exact[key])
            for g in (to_numpy(ours[key]), Input(unfused, dtype).values)
        ]
        assert errors[0] <= 3 * errors[1], key


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"reduction": "avg"}, ValueError, "reduction must be .* got 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must be in \[0, 1\]"),
        ({"softcap": np.nan}, ValueError, "softcap must be positive"),
        ({"z_loss": -1.0}, ValueError, "z_loss must be finite and at least 0"),
        ({"group": 0}, TypeError, "group must be a paddle.distributed group, got int"),
        ({"chunk_bytes": 0}, ValueError, "chunk_bytes must be positive"),
        ({"transpose_y": True}, ValueError, r"weight must have shape \[24, 24\], got \[24, 200\]"),
        ({"labels": Input(np.ones(299), "int64")}, ValueError, r"labels must have shape \[300\]"),
        ({"labels": Input(np.ones(300))}, ValueError, "labels must be int32 or int64, got float32"),
        ({"bias": Input(np.ones(24))}, ValueError, r"bias must have shape \[200\]"),
    ],
)
def test_bad_arguments(cpu, rng, options, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        pk.linear_cross_entropy(**tensors(head(rng) | options))


def test_the_cpu_gives_no_gradient_that_would_be_subnormal_in_a_product(cpu):
    logits = paddle.to_tensor([[0.0, -60.0, -70.0]], stop_gradient=False)
    (pk.cross_entropy(logits, paddle.to_tensor([0])) * 1e-6).backward()
    np.testing.assert_allclose(logits.grad.numpy()[0, 1:], [1e-6 * np.exp(-60), 0], rtol=1e-4)
