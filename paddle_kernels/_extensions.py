"""Imports an installed extension, or says how to get it."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def require(name: str) -> ModuleType:
    spec = find_spec(name)
    # In a checkout, a source folder of the same name passes for a package without an origin.
    if spec is None or spec.origin is None:
        raise ImportError(
            f"the {name} extension is not installed; in the paddle-kernels checkout, run: "
            f"python setup_ops.py install --only {name}",
            name=name,
        )
    return import_module(name)
