"""Finds, checks and loads the extensions."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ..builder.extensions import EXTENSIONS
from ..builder.record import LIBRARY, Record, damage

REBUILD = "python -m paddle_kernels rebuild"
_opened: dict[str, Any] = {}


def installed_folder(name: str) -> Path | None:
    extension = EXTENSIONS.get(name)
    if extension and not extension.module.exists():
        # This package may be a checkout's, whose install lies elsewhere.
        return next(filter(Path.is_dir, (Path(entry, extension.place) for entry in sys.path)), None)
    spec = find_spec(name)
    # In a checkout, a source folder of the same name passes for a package without an origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def load(name: str) -> ModuleType:
    """Imports an extension, and first compiles it into the user's cache if it is not installed."""
    if name not in EXTENSIONS:
        raise ValueError(f"load: name must be one of {', '.join(EXTENSIONS)}, got {name!r}")
    folder, module = installed_folder(name), EXTENSIONS[name].module
    if not module.exists():
        return _opened.get(name) or open_library(name, (folder or module.parent) / module.name)
    return import_module(name) if folder else _import_from(name, module)


def register_operators() -> None:
    """Registers the operators of every installed extension, so that an exported model loads."""
    for name in filter(installed_folder, EXTENSIONS):
        load(name)


def require(name: str) -> ModuleType:
    require_installed(name)
    return import_module(name)


def native(name: str) -> Any:
    """An installed extension's compiled part."""
    if name not in _opened:
        from .translation import untranslated  # Late, since it imports Paddle.

        untranslated(require_installed)(name)
        untranslated(load)(name)
    return _opened[name]


def open_library(name: str, module_file: str | Path) -> Any:
    """Loads an extension's compiled part, and registers its operators with Paddle."""
    from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

    from .autograd import register_node

    library = Path(module_file).with_name(LIBRARY)
    if not library.exists():
        from ..builder.jit import compiled_library

        library = compiled_library(EXTENSIONS[name])
    elif harm := damage(library):
        raise ImportError(f"{name} is damaged: {harm}. Run: {REBUILD}", name=name)
    elif mismatch := Record.of(library).mismatch():
        raise ImportError(f"{name} was {mismatch}. Run: {REBUILD}", name=name)
    compiled = _import_from(f"{name}._native", library)
    register_node(compiled)
    load_op_meta_info_and_register_op(str(library))
    _opened[name] = compiled
    return compiled


def require_installed(name: str) -> None:
    if name not in _opened and not installed_folder(name):
        raise ImportError(
            f"the {name} extension is not installed. Call paddle_kernels.load({name!r}) first, or "
            f"in the paddle-kernels checkout run: python setup_ops.py install --only {name}",
            name=name,
        )


def _import_from(name: str, path: Path) -> ModuleType:
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return module
