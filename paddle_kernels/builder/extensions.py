"""The one declaration of each extension, and what each source needs of a GPU."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

PACKAGE_ROOT = Path(__file__).resolve().parents[2]  # The checkout, or site-packages.
SHIPPED_SOURCES = Path("paddle_kernels", "_sources")  # An install carries them, to compile later.
IS_INSTALLED = (PACKAGE_ROOT / SHIPPED_SOURCES).is_dir()
SOURCE_ROOT = PACKAGE_ROOT / SHIPPED_SOURCES if IS_INSTALLED else PACKAGE_ROOT
LEAST_ARCHITECTURE = 70
HALVES = ("float16", "bfloat16")
FLOATS = ("float32", *HALVES)
PYTHON_PACKAGES = ("paddle_kernels", "mamba_ssm_paddle")
# Every CUDA source in these folders needs sm_80. One that needs sm_80 may include CUTLASS.
TENSOR_CORE_FOLDERS = ("ops/attention", "ops/gemm", "ops/mamba2", "ops/moe")


def least_architecture(source: Path) -> int:
    """A name such as *_sm89.cu gives it, or else the folder."""
    if named := re.search(r"_sm(\d+)a?$", source.stem):
        return int(named[1])
    return 80 if any(map(source.parent.match, TENSOR_CORE_FOLDERS)) else LEAST_ARCHITECTURE


@dataclass(frozen=True)
class Extension:
    """Folders are relative to the source root."""

    name: str
    folder: str  # Holds the bindings.
    kernels: str = ""  # The folder of its kernels, if that is another.
    gpu_dtypes: tuple[str, ...] = FLOATS  # The CPU has all three.
    borrowed: tuple[str, ...] = ()  # Sources of another family, whose headers it may include too.
    feature: str = ""  # Of the toolkit, without which it does not run on the GPU.

    @property
    def module(self) -> Path:
        """If this exists, the extension is a top-level package, and this its __init__.py."""
        return SOURCE_ROOT / self.folder / "module.py"

    @property
    def place(self) -> Path:
        """Its folder within site-packages."""
        return Path(self.name) if self.module.exists() else Path("paddle_kernels/_ext", self.name)

    @property
    def header(self) -> Path:
        """Declares the kernels' C entry points."""
        headers = (SOURCE_ROOT / (self.kernels or self.folder)).glob("*.h")
        return next(path for path in sorted(headers) if "PK_EXPORT" in path.read_text("utf-8"))

    @property
    def least_architecture(self) -> int:
        sources = (s for s in self.kernel_sources() if s.suffix == ".cu")
        return min(map(least_architecture, sources), default=LEAST_ARCHITECTURE)

    def kernel_sources(self) -> list[Path]:
        """These include no framework, and so are shared between builds."""
        folder = SOURCE_ROOT / (self.kernels or self.folder)
        found = [*sorted(folder.glob("*.cu")), *sorted(folder.glob("*.cc"))]
        kernels = [path for path in found if not path.name.endswith("binding.cc")]
        return [*kernels, *(SOURCE_ROOT / name for name in (*self.borrowed, "common/cpu/cpu.cc"))]

    def binding_sources(self) -> list[Path]:
        """These are compiled by Paddle's extension machinery."""
        return sorted((SOURCE_ROOT / self.folder).glob("*binding.cc"))

    def files(self) -> list[Path]:
        """All that it may be built from."""
        lenders = (str(Path(source).parent) for source in self.borrowed)
        names = {"common", self.folder, self.kernels, *lenders}
        folders = (SOURCE_ROOT / name for name in names if name)
        paths = (path for folder in folders for path in folder.rglob("*"))
        return sorted(path for path in paths if path.suffix in (".h", ".cuh", ".cc", ".cu", ".py"))

    def digest(self) -> str:
        return digest(*map(checksum, self.files()))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


# The slowest to compile come first, so that no core idles at the end.
EXTENSIONS = {
    extension.name: extension
    for extension in (
        Extension("causal_conv1d_cuda_pd", "causal_conv1d"),
        Extension("selective_scan_cuda_pd", "selective_scan"),
        Extension("fused_ln", "fused_ln"),
        Extension("fast_ln", "fast_ln", kernels="fused_ln"),
        Extension("paddle_bwd_ops", "paddle_bwd_ops", "ops/attention", HALVES),
        Extension("flash_attention", "ops/attention", gpu_dtypes=HALVES),
        Extension("weight_only", "ops/gemm", gpu_dtypes=HALVES),
        Extension("moe", "ops/moe", gpu_dtypes=HALVES, borrowed=("ops/gemm/forward_cpu.cc",)),
        Extension("fp8", "ops/fp8", feature="FP8"),
        Extension("mamba2", "ops/mamba2", gpu_dtypes=HALVES),
        Extension("fused_softmax", "ops/softmax"),
        Extension("fused_rope", "ops/rope"),
        Extension("loss", "ops/loss"),
        Extension("gated", "ops/gated"),
    )
}
