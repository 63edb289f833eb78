"""How a linear layer casts its input, its weight and its output's gradient."""

from typing import NamedTuple

from .quantized import Form


class Recipe(NamedTuple):
    input: Form
    weight: Form
    gradient: Form


_HYBRID = Recipe(Form("e4m3", "tensor"), Form("e4m3", "tensor"), Form("e5m2", "tensor"))
RECIPES = {
    "current": _HYBRID,
    "delayed": _HYBRID,
    "blockwise": Recipe(Form("e4m3", "block"), Form("e4m3", "block2d"), Form("e4m3", "block")),
}
