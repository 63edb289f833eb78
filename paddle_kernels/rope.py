"""The rotary position embedding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._arguments import require_tensors
from ._autograd import needs_gradient
from ._extensions import require
from ._registered import run_operator

_kernels = require("fused_rope")


class _Rotation(NamedTuple):
    table: Tensor  # Angles, or with `sin` cosines.
    sin: Tensor | None
    position_ids: Tensor | None
    batch_first: bool
    interleaved: bool
    transpose_output: bool

    def apply(self, tensors: Sequence[Tensor], backward: bool = False) -> list[Tensor]:
        other = tensors[1] if len(tensors) == 2 else None
        return _kernels.rotate(tensors[0], other, *self, backward)


class _Rotate(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, given: dict[str, _Rotation], *tensors: Tensor) -> Any:
        """The tables come in a dict, or PyLayer would take them for inputs."""
        ctx.set_materialize_grads(False)
        ctx.rotation, ctx.frozen = given["rotation"], [t.stop_gradient for t in tensors]
        return tuple(ctx.rotation.apply(tensors))

    @staticmethod
    def backward(ctx: PyLayerContext, *douts: Tensor | None) -> Any:
        wanted = {i: d for i, d in enumerate(douts) if d is not None and not ctx.frozen[i]}
        results = ctx.rotation.apply([*wanted.values()], backward=True) if wanted else []
        gradients = dict(zip(wanted, results, strict=True))
        return tuple(map(gradients.get, range(len(douts))))


def rotary_embedding(
    t: Tensor | Sequence[Tensor],
    freqs: Tensor,
    *,
    layout: str = "sbhd",
    interleaved: bool = False,
    position_ids: Tensor | None = None,
    transpose_output: bool = False,
) -> Any:
    """Turns the first r features of t by the angles `freqs`, which are (positions, r).

    t is (length, batch, heads, features), or has batch first if `layout` is "bshd". A pair (q, k)
    is rotated in one launch and gives a pair. Feature i turns with i + r/2, or if `interleaved`
    with its neighbour. `position_ids` (batch, length) picks each token's row of the table.
    """
    options = (layout, interleaved, transpose_output)
    return _rotate("rotary_embedding", t, {"freqs": freqs}, position_ids, *options)


def rotary_embedding_cached(
    t: Tensor | Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str = "sbhd",
    interleaved: bool = False,
    position_ids: Tensor | None = None,
    transpose_output: bool = False,
) -> Any:
    """`rotary_embedding`, given the angles' cosines and sines."""
    options = (layout, interleaved, transpose_output)
    return _rotate("rotary_embedding_cached", t, {"cos": cos, "sin": sin}, position_ids, *options)


@paddle.jit.not_to_static
def _rotate(
    op: str,
    t: Tensor | Sequence[Tensor],
    tables: dict[str, Tensor],
    position_ids: Tensor | None,
    layout: str,
    interleaved: bool,
    transpose_output: bool,
) -> Any:
    is_pair = isinstance(t, tuple | list)
    if is_pair and len(t) != 2:
        raise ValueError(f"{op}: t must be a tensor or a pair (q, k), got {len(t)} items")
    if layout not in ("sbhd", "bshd"):
        raise ValueError(f'{op}: layout must be "sbhd" or "bshd", got {layout!r}')
    named = {"q": t[0], "k": t[1]} if is_pair else {"t": t}
    require_tensors(op, named | tables, {"position_ids": position_ids})
    table = tables["cos" if "cos" in tables else "freqs"]
    flags = (layout == "bshd", bool(interleaved), bool(transpose_output))
    rotation = _Rotation(table, tables.get("sin"), position_ids, *flags)
    if not paddle.in_dynamic_mode():
        results = _in_graph(named, rotation)
    elif needs_gradient(named.values()):
        results = _Rotate.apply({"rotation": rotation}, *named.values())
    else:
        results = rotation.apply([*named.values()])
    return tuple(results) if is_pair else results[0]


def _in_graph(named: dict[str, Tensor], rotation: _Rotation) -> list[Tensor]:
    tables = dict(
        zip(("table", "sin@OPTIONAL", "position_ids@OPTIONAL"), rotation[:3], strict=True)
    )
    attributes = {"batch_first": rotation.batch_first, "interleaved": rotation.interleaved}
    name, outputs = ("rope", ["y"]) if "t" in named else ("rope_qk", ["q_out", "k_out"])
    return run_operator(f"paddle_kernels_{name}", named | tables, attributes, outputs, named)
