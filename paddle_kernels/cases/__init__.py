"""A random problem for each operator, with its reference. `check` and the generic tests run them.

Each family has a module here with a list `CASES`.
"""

import pkgutil
from importlib import import_module

from .case import Case


def all_cases() -> list[Case]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "case")
    return [case for name in names for case in import_module(f".{name}", __name__).CASES]
