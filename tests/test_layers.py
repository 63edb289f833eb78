from types import SimpleNamespace

import paddle
import pytest

from paddle_kernels import LayerNorm, RMSNorm, layer_norm, rms_norm
from tests.support import Input, assert_close, assert_equal


def assert_interchangeable(ours, theirs, shape, rng, tmp_path):
    x, path = Input(rng.standard_normal(shape)).tensor(), str(tmp_path / "layer.pdparams")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for source, target in [(theirs, ours), (ours, theirs)]:
        for parameter in source.parameters():
            parameter.set_value(rng.standard_normal(parameter.shape).astype("float32"))
        paddle.save(source.state_dict(), path)
        assert target.set_state_dict(paddle.load(path)) == ([], [])
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("shape", [24, [24], (3, 8)], ids=str)
@pytest.mark.parametrize(
    "absent", [{}, {"bias_attr": False}, {"weight_attr": False, "bias_attr": False}], ids=str
)
def test_layer_norm_is_interchangeable_with_paddles(cpu, rng, tmp_path, shape, absent):
    ours, theirs = (layer(shape, 1e-3, **absent) for layer in (LayerNorm, paddle.nn.LayerNorm))
    assert_interchangeable(
        ours, theirs, (2, 5, 3, 8) if shape == (3, 8) else (5, 24), rng, tmp_path
    )


@pytest.mark.parametrize("model, offset", [("Llama", 0), ("Gemma", 1)])
def test_rms_norm_is_interchangeable_with_paddlenlps(cpu, rng, tmp_path, model, offset):
    modeling = pytest.importorskip(f"paddlenlp.transformers.{model.lower()}.modeling")
    config = SimpleNamespace(
        hidden_size=24, rms_norm_eps=1e-3, sequence_parallel=False, use_fused_rms_norm=False
    )
    theirs = getattr(modeling, f"{model}RMSNorm")(config)
    assert_interchangeable(RMSNorm(24, 1e-3, weight_offset=offset), theirs, (5, 24), rng, tmp_path)


@pytest.mark.parametrize("layer, function", [(RMSNorm, rms_norm), (LayerNorm, layer_norm)])
@pytest.mark.parametrize("offset", [0, 1])
def test_starts_as_a_plain_norm_and_passes_its_options(device, rng, layer, function, offset):
    options = {"group_size": 4, "norm_before_gate": False}
    x, residual, gate = (Input(rng.standard_normal((5, 8))).tensor() for _ in range(3))
    norm = layer(8, weight_offset=offset, **options)
    results = norm(x, residual, gate)
    for pair in zip(results, function(x, residual=residual, gate=gate, **options), strict=True):
        assert_equal(*pair)
    results[0].backward()
    assert all(parameter.grad is not None for parameter in norm.parameters())


def test_several_axes_with_a_residual(cpu, rng):
    x, residual = (Input(rng.standard_normal((5, 3, 8))).tensor() for _ in range(2))
    y, total = LayerNorm([3, 8])(x, residual)
    assert_equal(total, x + residual)
    assert_close(y, paddle.nn.LayerNorm([3, 8])(total))


def test_wrong_axes(cpu):
    with pytest.raises(ValueError, match=r"x must end in axes \[3, 8\], got shape \[2, 8, 3\]"):
        LayerNorm([3, 8])(paddle.ones([2, 8, 3]))
