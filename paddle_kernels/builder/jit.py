"""Compiles an extension on first use, into the user's cache."""

import os
from pathlib import Path

from .build import binding_settings, built, paddles_toolchain, record_for
from .extensions import Extension, digest
from .layout import copy_library
from .process import tell
from .record import LIBRARY, damage
from .toolchain import Toolchain, default_jobs


def cache_dir() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PADDLE_KERNELS_CACHE") or caches / "paddle_kernels").resolve()


def cached_path(extension: Extension, toolchain: Toolchain) -> Path:
    commands = toolchain.commands(extension)
    key = digest(record_for(extension, toolchain), binding_settings(toolchain), *commands)
    return cache_dir() / f"{extension.name}-{key}" / LIBRARY


def compiled_library(extension: Extension) -> Path:
    toolchain = paddles_toolchain()
    if damage(library := cached_path(extension, toolchain)):
        tell(f"paddle_kernels: compiling {extension.name}, once")
        with built([extension], toolchain, cache_dir() / "build", default_jobs()) as libraries:
            if damage(library):  # Another rank may have come first, and be loading it.
                library.unlink(missing_ok=True)
                copy_library(libraries[extension], library.parent)
    return library
