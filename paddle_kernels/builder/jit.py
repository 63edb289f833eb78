"""Compiles an extension on first use, into the user's cache."""

import os
import tempfile
from pathlib import Path

from .build import Target, build, find_target
from .extensions import Extension, digest
from .layout import copy_library
from .process import locked, tell
from .record import LIBRARY, Record, damage
from .toolchain import default_jobs


def cache_dir() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PADDLE_KERNELS_CACHE") or caches / "paddle_kernels").resolve()


def cached_path(extension: Extension, target: Target) -> Path:
    tools = target.toolchain
    key = digest(
        target.record(extension), target.binding_settings, tools, tools.commands(extension)
    )
    return cache_dir() / f"{extension.name}-{key}" / LIBRARY


def compiled_library(extension: Extension) -> Path:
    target = find_target()
    library, build_dir = cached_path(extension, target), cache_dir() / "build"
    if not damage(library):
        return library
    tell(f"paddle_kernels: compiling {extension.name} for {target.description}, once")
    target.warn([extension])
    with locked(build_dir) as lock:
        if damage(library):
            (built,) = build([extension], target, build_dir, lock, default_jobs(), tell).values()
            # Each file appears whole or not at all, so readers need no lock.
            library.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                copy_library(built, Path(scratch))
                for file in (library, Record.path(library)):
                    Path(scratch, file.name).replace(file)
    return library
