"""Compiles one source with Paddle's extension machinery, into an object or a whole library.

Run as a script in the build folder, once for each product: that machinery keeps global state.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any


def build(request: dict[str, Any], product: Path, flags: list[str]) -> None:
    # Our kernels are already compiled, and Paddle 3 fails on forms of the list that we accept.
    os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)
    os.environ["MAX_JOBS"] = "1"
    if request["cuda"]:
        os.environ["CUDA_HOME"] = request["cuda"]  # Paddle reads it on import.
        flags.append("-DPADDLE_WITH_CUDA")
    import setuptools
    from paddle.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    class LibraryOnly(BuildExtension):
        def run(self) -> None:
            # Paddle 3 would go on to load the library and write a Python stub; we have our own.
            setuptools.command.build_ext.build_ext.run(self)

    extension = (CUDAExtension if request["cuda"] else CppExtension)(
        sources=[request["source"]],
        include_dirs=request["include_dirs"],
        library_dirs=request["library_dirs"],
        runtime_library_dirs=list(request["library_dirs"]),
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
    shutil.move(next(Path().rglob(f"*{product.suffix}")), product)


def main() -> None:
    request, name = json.loads(sys.argv[1]), sys.argv[2]
    request["objects"], product = [*map(os.path.abspath, request["objects"])], Path(name).resolve()
    flags = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *request["defines"]]
    # A fresh folder each time: Paddle 3 links old objects even after a compile has failed.
    with tempfile.TemporaryDirectory(dir=product.parent) as scratch:
        os.chdir(scratch)
        build(request, product, [*flags, "-MMD", "-MF", f"{product}.d", "-MT", name])


if __name__ == "__main__":
    main()
