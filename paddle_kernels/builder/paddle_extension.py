"""Compiles one source with Paddle's extension machinery, into an object or a whole library.

Run as a script in the build folder, once for each product: that machinery keeps global state.
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

request, product = json.loads(sys.argv[1]), Path(sys.argv[2]).resolve()
flags = ["-std=c++17", "-O2", "-g0", "-w", "-fvisibility=hidden", *request["defines"]]
flags += ["-MMD", "-MF", f"{product}.d", "-MT", product.name]
if "home" in request:
    os.environ["CUDA_HOME"] = request["home"]
    flags.append("-DPADDLE_WITH_CUDA")
# Our kernels are already compiled, and Paddle 3 fails on forms of the list that we accept.
os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)
os.environ["MAX_JOBS"] = "1"
warnings.simplefilter("ignore")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Compilers report on stderr.

import setuptools  # noqa: E402
from paddle.utils import cpp_extension  # noqa: E402 (it reads CUDA_HOME on import)


class LibraryOnly(cpp_extension.BuildExtension):
    def run(self) -> None:
        # Paddle 3 would go on to load the library and write a Python stub; we have our own.
        setuptools.command.build_ext.build_ext.run(self)


extension = (cpp_extension.CUDAExtension if "home" in request else cpp_extension.CppExtension)(
    sources=[request["source"]],
    include_dirs=[request["root"], *request.get("include", ())],
    library_dirs=[*request.get("lib", ())],
    runtime_library_dirs=[*request.get("lib", ())],
    extra_objects=[*map(os.path.abspath, request["objects"])],
    extra_compile_args={"cxx": flags, "nvcc": []},
    # fast_ln and fused_ln export the same entry points; each must call its own.
    extra_link_args=["-pthread", "-Wl,-Bsymbolic-functions"],
)
extension.name = "_native"
# A fresh folder each time: Paddle 3 links old objects even after a compile has failed.
with tempfile.TemporaryDirectory(dir=product.parent) as scratch:
    os.chdir(scratch)
    words = ["--quiet", "build_ext", "--build-lib", "lib", "--build-temp", "objects"]
    setuptools.setup(
        name="_native",
        ext_modules=[extension],
        cmdclass={"build_ext": LibraryOnly},
        script_args=words,
    )
    next(Path().rglob(f"*{product.suffix}")).replace(product)
