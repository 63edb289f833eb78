"""The rotary position embedding."""

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from ._runtime.amp import WithoutAmp
from ._runtime.arguments import public
from ._runtime.graph import is_learned
from ._runtime.loading import require
from ._runtime.operator import KernelOperator
from .reference.rope import rotary_embedding_cached_ref, rotary_embedding_ref

require("fused_rope")
_rotate_one = KernelOperator("fused_rope", "rope")
_rotate_pair = KernelOperator("fused_rope", "rope_qk")


@public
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
    return _rotate("rotary_embedding", t, freqs, None, position_ids, *options)


@public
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
    if sin is None:  # The kernel would take the cosines for angles.
        raise TypeError("rotary_embedding_cached: sin must be a tensor")
    options = (layout, interleaved, transpose_output)
    return _rotate("rotary_embedding_cached", t, cos, sin, position_ids, *options)


def _rotate(
    op: str,
    t: Tensor | Sequence[Tensor],
    table: Tensor,
    sin: Tensor | None,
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
    if is_learned(table) or is_learned(sin):  # The kernel has no gradient for them.
        options = {"layout": layout, "interleaved": interleaved, "position_ids": position_ids}
        tables = [table] if sin is None else [table, sin]
        # The kernel's own checks, on a result that is dropped.
        constants = (table.detach(), None if sin is None else sin.detach())
        _rotate(op, t, *constants, position_ids, layout, interleaved, False)
        reference: Any = rotary_embedding_ref if sin is None else rotary_embedding_cached_ref
        with WithoutAmp():
            return reference(t, *tables, **options)
    rest = (table, sin, position_ids, layout == "bshd", interleaved, transpose_output)
    return tuple(_rotate_pair(*t, *rest)) if is_pair else _rotate_one(t, *rest)[0]
