"""Compiles an extension on first use, into the user's cache."""

import os
from pathlib import Path

from .build import Target, built, find_target
from .extensions import Extension, digest
from .layout import copy_library
from .process import tell
from .record import LIBRARY, damage
from .toolchain import default_jobs


def cache_dir() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PADDLE_KERNELS_CACHE") or caches / "paddle_kernels").resolve()


def cached_path(extension: Extension, target: Target) -> Path:
    commands, cuda = target.toolchain.commands(extension), target.toolchain.cuda
    key = digest(target.record(extension), target.binding_settings, commands, cuda and cuda.version)
    return cache_dir() / f"{extension.name}-{key}" / LIBRARY


def compiled_library(extension: Extension) -> Path:
    target = find_target()
    if damage(library := cached_path(extension, target)):
        tell(f"paddle_kernels: compiling {extension.name}, once")
        with built([extension], target, cache_dir() / "build", default_jobs()) as libraries:
            if damage(library):  # Another rank may have come first, and be loading it.
                library.unlink(missing_ok=True)
                copy_library(libraries[extension], library.parent)
    return library
