"""Switches a model that is already built to our operators. `rules.py` lists what is switched."""

from .report import Patched as Patched
from .rules import Rule as Rule
from .switching import patch as patch
from .switching import unpatch as unpatch
