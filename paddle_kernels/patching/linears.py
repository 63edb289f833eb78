"""Chooses the linear layers that `quantize` and `fp8.convert` change."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from paddle.nn import Layer, Linear

from .stock import has_hooks, is_plain_linear, is_servable, layers_of

# Heads, routers, and the two small layers whose weights Mamba's fast path reads.
SKIPPED = ("lm_head", "score", "gate", "router", "shared_expert_gate", "x_proj", "dt_proj")


def obstacles(
    op: str,
    model: Layer,
    skip: Collection[str],
    also: type | None = None,
    is_plain: Callable[[Layer], bool] = is_plain_linear,
) -> dict[str, str | None]:
    """Each linear layer's name, with any reason to leave it. `also` counts as a plain one."""
    if isinstance(skip, str):
        raise TypeError(f"{op}: skip must be a list of names, got {skip!r}")
    layers = layers_of(op, model)
    uses = Counter(id(child) for layer in layers.values() for child in layer._sub_layers.values())
    uses.update(id(p) for layer in layers.values() for p in layer._parameters.values())

    def obstacle(name: str, layer: Layer) -> str | None:
        if any(f".{skipped}." in f".{name}." for skipped in skip):
            return "it is in skip"
        if type(layer) is also:
            return None
        if not name:
            return "it is the model itself"
        if has_hooks(layer):
            return "it has a hook"
        if not is_plain(layer):
            return f"it has a forward of its own ({type(layer).__module__}.{type(layer).__name__})"
        if uses[id(layer)] > 1 or uses[id(layer.weight)] > 1:
            return "its weight is shared"
        return None if is_servable(layer.weight) else "its weight is not fp32, fp16 or bf16"

    def is_linear(layer: Layer) -> bool:
        return "Linear" in type(layer).__name__ or isinstance(layer, Linear)

    return {name: obstacle(name, layer) for name, layer in layers.items() if is_linear(layer)}


def layer_at(model: Layer, name: str) -> Layer:
    for part in filter(None, name.split(".")):
        model = model._sub_layers[part]
    return model


def summary_of(left_alone: Mapping[str, str]) -> str:
    counts = Counter(left_alone.values())
    return "".join(f"\n  {count} left alone: {reason}" for reason, count in counts.items())
