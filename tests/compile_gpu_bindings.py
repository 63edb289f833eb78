"""Compiles the bindings' GPU branches against the headers of any installed Paddle."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor

from paddle.utils.cpp_extension.extension_utils import find_paddle_includes

from paddle_kernels.builder.extensions import EXTENSIONS, SOURCE_ROOT
from paddle_kernels.builder.process import run
from paddle_kernels.builder.toolchain import default_jobs, find_toolchain

toolchain = find_toolchain([])
folders = [*find_paddle_includes(), sysconfig.get_path("include"), *toolchain.folders["include"]]
flags = ["-std=c++17", "-fsyntax-only", "-DPADDLE_WITH_CUDA", "-DPADDLE_WITH_CUSTOM_KERNEL"]


def compile_binding(source):
    includes = (f"-I{folder}" for folder in (SOURCE_ROOT, *folders))
    run([*toolchain.cxx, *flags, *includes, source], f"compiling {source}")
    return source.parent.name, source.name


def has_own_use_of_paddle(source):
    """The other bindings reach Paddle and CUDA only through common/binding, as these do too."""
    text = "".join(file.read_text() for file in [source, *source.parent.glob("*binding.h")])
    return "PADDLE_WITH_CUDA" in text or '#include "paddle/' in text


sources = [source for extension in EXTENSIONS.values() for source in extension.binding_sources()]
with ThreadPoolExecutor(default_jobs()) as pool:
    for parts in pool.map(compile_binding, filter(has_own_use_of_paddle, sources)):
        print("/".join(parts), "compiles")
