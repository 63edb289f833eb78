"""Compiles one binding with Paddle's extension machinery, and links it with its kernels.

Run as a script in an empty folder, once for each extension: that machinery keeps global state.
"""

import json
import sys
from pathlib import Path

import setuptools
from paddle.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension


class LibraryOnly(BuildExtension):
    def run(self) -> None:
        # Paddle 3 would go on to load the library and write a Python stub; we have our own.
        setuptools.command.build_ext.build_ext.run(self)


def main() -> None:
    request, library = json.loads(sys.argv[1]), Path(sys.argv[2])
    flags = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *request["defines"]]
    extension = (CUDAExtension if request["cuda"] else CppExtension)(
        sources=request["sources"],
        include_dirs=request["include_dirs"],
        extra_objects=request["objects"],
        extra_compile_args={"cxx": flags, "nvcc": []},
        # fast_ln and fused_ln export the same entry points; each must call its own.
        extra_link_args=["-pthread", "-Wl,-Bsymbolic-functions"],
    )
    extension.name = "_native"
    setuptools.setup(
        name="_native",
        ext_modules=[extension],
        cmdclass={"build_ext": LibraryOnly},
        script_args=["--quiet", "build_ext", "--build-lib", "lib", "--build-temp", "objects"],
    )
    Path("lib/_native.so").replace(library)


if __name__ == "__main__":
    main()
