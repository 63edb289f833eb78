"""Mixtures of experts. The choice of experts is made on the host, so these need eager mode."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from .._runtime.amp import as_dtype
from .common import kept_where, widener
from .weight_only import activated, exact_weight


def _best_first(values: NDArray[Any]) -> NDArray[Any]:
    return np.lexsort((-np.where(np.isnan(values), 0, values), ~np.isnan(values)))


def _within_top_groups(keys: NDArray[Any], groups: int, top: int, has_bias: bool) -> NDArray[Any]:
    grouped = keys.reshape(*keys.shape[:-1], groups, keys.shape[-1] // groups)
    ranked = np.take_along_axis(grouped, _best_first(grouped), -1)
    merits = ranked[..., : 2 if has_bias else 1].sum(-1)
    is_kept = _best_first(merits).argsort(-1) < top
    return np.where(is_kept[..., None], grouped, 0 if has_bias else -np.inf).reshape(keys.shape)


def moe_route_ref(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = False,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> tuple[Tensor, Tensor]:
    wide = widener(logits)
    if scoring == "sigmoid":
        scores = functional.sigmoid(wide(logits))
    else:  # Paddle's softmax raises what is small to e^-64.
        powers = (wide(logits) - wide(logits).detach().max(-1, keepdim=True)).exp()
        scores = powers / powers.sum(-1, keepdim=True)
    keys = scores.numpy() + (0 if bias is None else wide(bias).numpy())
    if groups and top_groups:
        keys = _within_top_groups(keys, groups, top_groups, bias is not None)
    experts = paddle.to_tensor(np.array(_best_first(keys)[..., :k], np.int32), place=logits.place)
    shares = paddle.index_sample(scores.reshape([-1, keys.shape[-1]]), experts.reshape([-1, k]))
    shares = shares.reshape(experts.shape)
    if bias is not None:  # Its gradient is zeros.
        shares = shares + kept_where(paddle.zeros_like(bias, "bool"), wide(bias)).sum()
    return experts, shares / (shares.sum(-1, keepdim=True) + 1e-20) if normalize else shares


def _product(x: Tensor, weights: Any, expert: int) -> Tensor:
    wide = widener(x)
    own = wide(weights)[expert] if isinstance(weights, Tensor) else weights[expert]
    if not isinstance(own, Tensor):
        own = paddle.to_tensor(exact_weight(own), place=x.place)
    return paddle.matmul(x, wide(own))


def grouped_matmul_ref(
    x: Tensor, weights: Any, ends: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    wide, bounds = widener(x), [0, *ends.tolist()]
    outputs = (weights if isinstance(weights, Tensor) else weights[0]).shape[-1]
    y = wide(paddle.to_tensor(np.zeros((len(x), outputs), np.float32), place=x.place))
    for expert in np.flatnonzero(np.diff(bounds)).tolist():
        rows = paddle.to_tensor(np.arange(*bounds[expert : expert + 2]), place=x.place)
        sums = _product(wide(x).index_select(rows), weights, expert)
        sums = sums if bias is None else sums + wide(bias)[expert]
        y = y + paddle.scatter_nd(rows[:, None], activated(sums, activation), y.shape)
    return as_dtype(y, x.dtype)


def moe_mlp_ref(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    gate: Any,
    up: Any,
    down: Any,
    activation: str | None = "silu",
) -> Tensor:
    wide, chosen = widener(x), experts.numpy().ravel()
    tokens = wide(x).reshape([-1, x.shape[-1]])
    y = paddle.zeros_like(tokens)
    for expert in sorted(set(chosen.tolist()) - {-1}):
        (pairs,) = np.nonzero(chosen == expert)
        rows, places = (
            paddle.to_tensor(i, place=x.place) for i in (pairs // experts.shape[-1], pairs)
        )
        own = tokens.index_select(rows)
        sums = _product(own, gate, expert)
        sums, factor = sums.chunk(2, -1) if up is None else (sums, _product(own, up, expert))
        results = _product(activated(sums, activation) * factor, down, expert)
        results = wide(shares).reshape([-1, 1]).index_select(places) * results
        y = y + paddle.scatter_nd(rows[:, None], results, y.shape)
    return as_dtype(y.reshape(x.shape), x.dtype)
