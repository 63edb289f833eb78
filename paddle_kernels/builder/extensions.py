"""The one declaration of each extension."""

from dataclasses import dataclass
from pathlib import Path

PACKAGE_ROOT = Path(__file__).resolve().parents[2]  # The checkout, or site-packages.
SHIPPED_SOURCES = Path("paddle_kernels", "_sources")  # An install carries them, to compile later.
IS_INSTALLED = (PACKAGE_ROOT / SHIPPED_SOURCES).is_dir()
SOURCE_ROOT = PACKAGE_ROOT / SHIPPED_SOURCES if IS_INSTALLED else PACKAGE_ROOT
PUBLIC_HEADER = SOURCE_ROOT / "common" / "paddle_kernels.h"
LEAST_ARCHITECTURE = 70
FLOATS = ("float32", "float16", "bfloat16")
PYTHON_PACKAGES = ("paddle_kernels", "mamba_ssm_paddle")


@dataclass(frozen=True)
class Extension:
    """Paths are relative to the source root."""

    name: str
    folder: str  # Holds module.py, which is installed as the package's __init__.py.
    bindings: tuple[str, ...]  # Compiled by Paddle's extension machinery.
    kernels: tuple[str, ...]  # Include no framework, and so are shared between builds.
    gpu_dtypes: tuple[str, ...] = FLOATS  # The CPU has all three.
    least_architecture: int = LEAST_ARCHITECTURE

    @property
    def module(self) -> Path:
        return SOURCE_ROOT / self.folder / "module.py"

    def all_sources(self) -> list[Path]:
        return [self.module, *self.binding_sources(), *self.kernel_sources(cuda=True)]

    def kernel_sources(self, cuda: bool) -> list[Path]:
        sources = [SOURCE_ROOT / source for source in (*self.kernels, "common/cpu.cc")]
        return [source for source in sources if cuda or source.suffix != ".cu"]

    def binding_sources(self) -> list[Path]:
        return [SOURCE_ROOT / source for source in self.bindings]


_NORM_KERNELS = (
    "fused_ln/norm_backward.cu",
    "fused_ln/norm_forward.cu",
    "fused_ln/norm_streaming.cu",
    "fused_ln/norm_decoding.cu",
    "fused_ln/norm_cpu.cc",
)

# Within and between extensions, the slowest sources come first, so that no core idles at the end.
EXTENSIONS = {
    extension.name: extension
    for extension in (
        Extension(
            "causal_conv1d_cuda_pd",
            "causal_conv1d",
            ("causal_conv1d/binding.cc",),
            (
                "causal_conv1d/conv_channel_last.cu",
                "causal_conv1d/conv_channel_first.cu",
                "causal_conv1d/conv_dense_rows.cu",
                "causal_conv1d/conv_cuda.cu",
                "causal_conv1d/conv_update.cu",
                "causal_conv1d/conv_cpu.cc",
            ),
        ),
        Extension(
            "selective_scan_cuda_pd",
            "selective_scan",
            ("selective_scan/binding.cc", "selective_scan/graph_binding.cc"),
            (
                "selective_scan/scan_float32.cu",
                "selective_scan/scan_float16.cu",
                "selective_scan/scan_bfloat16.cu",
                "selective_scan/scan_cuda.cu",
                "selective_scan/scan_cpu.cc",
                "selective_scan/update_cuda.cu",
                "selective_scan/update_cpu.cc",
            ),
        ),
        Extension(
            "fused_ln",
            "fused_ln",
            ("fused_ln/binding.cc", "fused_ln/fusions_binding.cc"),
            _NORM_KERNELS,
        ),
        Extension("fast_ln", "fast_ln", ("fast_ln/binding.cc",), _NORM_KERNELS),
        Extension(
            "paddle_bwd_ops",
            "paddle_bwd_ops",
            ("paddle_bwd_ops/attention_binding.cc", "paddle_bwd_ops/linear_binding.cc"),
            (
                "paddle_bwd_ops/attention_sm80.cu",
                "paddle_bwd_ops/attention_sm90a.cu",
                "paddle_bwd_ops/attention_plan.cu",
                "paddle_bwd_ops/attention_cuda.cu",
                "paddle_bwd_ops/attention_cpu.cc",
            ),
            gpu_dtypes=("float16", "bfloat16"),
            least_architecture=80,
        ),
        Extension(
            "fused_softmax",
            "fused_softmax",
            ("fused_softmax/binding.cc",),
            (
                "fused_softmax/softmax_forward.cu",
                "fused_softmax/softmax_backward.cu",
                "fused_softmax/softmax_cpu.cc",
            ),
        ),
        Extension(
            "fused_rope",
            "fused_rope",
            ("fused_rope/binding.cc",),
            ("fused_rope/rope_cuda.cu", "fused_rope/rope_cpu.cc"),
        ),
    )
}
