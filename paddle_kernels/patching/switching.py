"""Chooses the rules for a model's layers, and turns them on and off."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paddle.nn import Layer

from .._runtime.loading import native
from .dispatch import Switched
from .families import TESTED_VERSIONS, family_of
from .report import Patched
from .rules import EXTENSIONS, LIBRARY_RULES, Rule
from .stock import STATE, has_own_forward, kind_of, kind_of_class, layers_of, owner_of, switches_of

# On by default, yet an install without their extensions must go on patching the rest.
_OPTIONAL = ("attention", "mlp", "moe")


def patch(
    model: Layer,
    *,
    norm: bool = True,
    residual_norm: bool = True,
    rope: bool = True,
    attention: bool = True,
    mlp: bool = True,
    moe: bool = True,
    loss: bool = False,
    rules: Sequence[Rule] = (),
) -> Patched:
    """Switches a PaddleNLP model's layers to our operators, in place, and says which.

    With `loss`, a model that is given labels returns None for its logits, unless it is evaluating
    under `no_grad`. `rules` serve classes of your own. A model that is not known gets its
    `paddle.nn.LayerNorm` layers switched, and a warning.
    """
    layers = layers_of("patch", model)
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(f"patch: rules must be a list of paddle_kernels.Rule, got {rules!r}")
    wanted = norm, residual_norm, rope, attention, mlp, moe, loss, True
    switches = [switch for switch, is_on in zip(EXTENSIONS, wanted, strict=True) if is_on]
    patched = Patched(next(filter(None, map(family_of, map(kind_of, layers.values()))), None))
    # Before any change, so that a missing extension leaves the model as it was.
    choices = [(n, c) for n, layer in layers.items() for c in _choices(layer, switches, rules)]
    for name, (switch, obstacle, is_listed, rule) in choices:
        layer = layers[name]
        if not obstacle:
            earlier = () if rule else switches_of(layer)
            vars(layer)[STATE] = Switched(owner_of(layer), (*earlier, switch), rule)
        if is_listed and obstacle:
            patched.left_alone.setdefault(switch, {})[name] = obstacle
        elif is_listed:
            getattr(patched, switch).append(name)
    if "loss" in switches and not patched.loss and "loss" not in patched.left_alone:
        patched.left_alone["loss"] = {"": "it has no head and criterion that patch can join"}
    if patched.family is None and not rules:
        warnings.warn(
            f"patch: {type(model).__name__} is not a model that paddle_kernels knows, so only "
            f"its standard norm layers were switched ({len(patched.norm)})",
            stacklevel=2,
        )
    _warn_of_untested_versions(layers)
    return patched


def unpatch(model: Layer) -> None:
    """Gives every layer that `patch` has switched its own code again."""
    for layer in layers_of("unpatch", model).values():
        vars(layer).pop(STATE, None)


class _Choice(NamedTuple):
    switch: str
    obstacle: str | None
    is_listed: bool = True
    rule: Rule | None = None


def _choices(layer: Layer, switches: Sequence[str], rules: Sequence[Rule]) -> Iterator[_Choice]:
    owner, state = owner_of(layer), vars(layer).get(STATE)
    for rule in rules:
        if rule.switch in switches and isinstance(layer, rule.each_class):
            is_overridden = "forward" in vars(layer) or not any(
                isinstance(layer, named) and issubclass(named, owner) for named in rule.each_class
            )
            obstacle = "it has a forward of its own" if is_overridden else None
            is_done = state is not None and state.rule == rule
            yield _Choice(rule.switch, "already switched" if is_done else obstacle, rule=rule)
            return
    kinds = {kind_of_class(base) for base in type(layer).__mro__}
    for step in LIBRARY_RULES:
        if step.switch not in switches or kinds.isdisjoint(step.kinds):
            continue
        if state and (state.rule or step.switch in state.switches):
            obstacle = "already switched"
        elif kind_of(layer) not in step.kinds or has_own_forward(layer):
            obstacle = "it has a forward of its own"
        else:
            obstacle = step.obstacle(layer) or _missing_extension(step.switch)
        yield _Choice(step.switch, obstacle, step.is_listed)


def _missing_extension(switch: str) -> str | None:
    try:
        for name in EXTENSIONS[switch]:
            native(name)
    except ImportError as error:
        if switch not in _OPTIONAL:
            raise
        return str(error)
    return None


def _warn_of_untested_versions(layers: dict[str, Layer]) -> None:
    used = {owner_of(layer).__module__.partition(".")[0] for layer in layers.values()}
    for library in used & TESTED_VERSIONS.keys():
        version, tested = sys.modules[library].__version__, TESTED_VERSIONS[library]
        if version.partition(".post")[0] not in tested:
            warnings.warn(
                f"patch: {library} {version} has not been tested, only {' and '.join(tested)}. "
                "Compare the model's results before and after patching",
                stacklevel=3,
            )
