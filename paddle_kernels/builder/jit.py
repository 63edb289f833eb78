"""Compiles an extension on first use, into the user's cache."""

import os
import tempfile
from pathlib import Path

from .build import Target, build, find_target
from .cache import digest
from .extensions import Extension
from .layout import copy_file
from .process import locked, tell
from .record import LIBRARY, Record
from .toolchain import default_jobs


def cache_dir() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PADDLE_KERNELS_CACHE") or caches / "paddle_kernels").resolve()


def cached_path(extension: Extension, target: Target) -> Path:
    key = digest([target.record(extension), target.settings(extension)])
    return cache_dir() / f"{extension.name}-{key}" / LIBRARY


def compiled_library(extension: Extension) -> Path:
    target = find_target()
    library = cached_path(extension, target)
    if library.exists():
        return library
    tell(f"paddle_kernels: compiling {extension.name} for {target.description}, once")
    target.warn([extension])
    build_dir = cache_dir() / "build"
    with locked(build_dir):
        if not library.exists():
            (built,) = build([extension], target, build_dir, default_jobs(), _ignore).values()
            # The folder appears whole or not at all, so readers need no lock.
            with tempfile.TemporaryDirectory(dir=build_dir) as scratch:
                staged = Path(scratch, "staged", LIBRARY)
                copy_file(built, staged)
                copy_file(Record.path(built), Record.path(staged))
                staged.parent.rename(library.parent)
    return library


def _ignore(progress: str) -> None:
    pass
