"""The one declaration of each extension."""

from dataclasses import dataclass
from pathlib import Path

PACKAGE_ROOT = Path(__file__).resolve().parents[2]  # The checkout, or site-packages.
SHIPPED_SOURCES = Path("paddle_kernels", "_sources")  # An install carries them, to compile later.
IS_INSTALLED = (PACKAGE_ROOT / SHIPPED_SOURCES).is_dir()
SOURCE_ROOT = PACKAGE_ROOT / SHIPPED_SOURCES if IS_INSTALLED else PACKAGE_ROOT
LEAST_ARCHITECTURE = 70
FLOATS = ("float32", "float16", "bfloat16")
PYTHON_PACKAGES = ("paddle_kernels", "mamba_ssm_paddle")


@dataclass(frozen=True)
class Extension:
    """Paths are relative to the source root."""

    name: str
    folder: str  # Holds module.py, which is installed as the package's __init__.py.
    kernels: str = ""  # The folder of its kernels, if that is another.
    gpu_dtypes: tuple[str, ...] = FLOATS  # The CPU has all three.
    least_architecture: int = LEAST_ARCHITECTURE

    @property
    def module(self) -> Path:
        return SOURCE_ROOT / self.folder / "module.py"

    def all_sources(self) -> list[Path]:
        return [self.module, *self.binding_sources(), *self.kernel_sources(cuda=True)]

    @property
    def header(self) -> Path:
        """Declares the kernels' C entry points."""
        headers = (SOURCE_ROOT / (self.kernels or self.folder)).glob("*.h")
        return next(path for path in sorted(headers) if "PK_EXPORT" in path.read_text("utf-8"))

    def kernel_sources(self, cuda: bool) -> list[Path]:
        """These include no framework, and so are shared between builds."""
        folder = SOURCE_ROOT / (self.kernels or self.folder)
        found = [*sorted(folder.glob("*.cu") if cuda else []), *sorted(folder.glob("*.cc"))]
        kernels = [path for path in found if not path.name.endswith("binding.cc")]
        return [*kernels, SOURCE_ROOT / "common/cpu/cpu.cc"]

    def binding_sources(self) -> list[Path]:
        """These are compiled by Paddle's extension machinery."""
        return sorted((SOURCE_ROOT / self.folder).glob("*binding.cc"))


# The slowest to compile come first, so that no core idles at the end.
EXTENSIONS = {
    extension.name: extension
    for extension in (
        Extension("causal_conv1d_cuda_pd", "causal_conv1d"),
        Extension("selective_scan_cuda_pd", "selective_scan"),
        Extension("fused_ln", "fused_ln"),
        Extension("fast_ln", "fast_ln", kernels="fused_ln"),
        Extension(
            "paddle_bwd_ops",
            "paddle_bwd_ops",
            kernels="ops/attention",
            gpu_dtypes=("float16", "bfloat16"),
            least_architecture=80,
        ),
        Extension("fused_softmax", "ops/softmax"),
        Extension("fused_rope", "ops/rope"),
    )
}
