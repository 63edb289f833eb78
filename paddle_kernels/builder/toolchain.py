"""Finds the compilers, and decides the architectures and flags."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from .extensions import LEAST_ARCHITECTURE, SOURCE_ROOT, Extension, least_architecture
from .process import BuildError, run

DEFAULT_ARCHITECTURES = (75, 80, 90)
# Each is the macro PK_NAME in the kernels: the first toolkit with it, and the architectures.
_FEATURES = {
    "WGMMA": (12.0, range(90, 91), "the kernels for Hopper's tensor cores"),
    "CLUSTERS": (12.1, range(90, 999), "clusters in wide norms and bulk prefetch in the softmax"),
    "FP8": (12.4, range(89, 999), "products in FP8"),
}
_NVCC_FLAGS = "--extended-lambda --expt-relaxed-constexpr -Xcompiler=-fPIC,-fvisibility=hidden"
_NVCC_FLAGS += " -diag-suppress=128,177"  # Code that only some of a template's instances use.
# The last two let loops with comparisons and square roots vectorise; values are not affected.
_CPU_FLAGS = "-fPIC -fvisibility=hidden -pthread -fopenmp-simd -fno-trapping-math -fno-math-errno"


@dataclass(frozen=True)
class Toolchain:
    driver: list[str]  # Compiles for the GPU, if there is a toolkit, and links.
    cxx: list[str]
    versions: str  # As the compilers give them.
    release: float = 0  # Of the CUDA toolkit. Without one, the fields from here on are empty.
    architectures: Sequence[int] = ()  # Ascending; 90 is sm_90.
    dropped: Sequence[str] = ()  # A warning for each that was wanted too.
    folders: dict[str, Any] = field(default_factory=dict)  # Its "home", "include" and "lib".

    def could_use(self, feature: str) -> bool:
        return any(sm in _FEATURES[feature][1] for sm in self.architectures)

    def has(self, feature: str) -> bool:
        return self.could_use(feature) and self.release >= _FEATURES[feature][0]

    def left_out(self) -> list[str]:
        return [describe(f) for f in _FEATURES if self.could_use(f) and not self.has(f)]

    def serving(self, least: int) -> list[int]:
        """The architectures for a source that needs `least`; with CUDA never none, so it links."""
        return [sm for sm in self.architectures if sm >= least] or ([least] if self.release else [])

    def commands(self, extension: Extension) -> Iterator[tuple[Path, list[str]]]:
        """What compiles each kernel source that this toolchain serves, but for the output."""
        for source in extension.kernel_sources():
            rest = ["-std=c++17", "-O3", f"-I{SOURCE_ROOT}", "-c", str(source)]
            if source.suffix == ".cc":
                yield source, [*self.cxx, *_CPU_FLAGS.split(), *rest]
            elif self.has("WGMMA") if source.match("*_sm90a.cu") else self.release:
                yield source, [*self.driver, *_NVCC_FLAGS.split(), *self._gpu_flags(source), *rest]

    def _gpu_flags(self, source: Path) -> list[str]:
        served = self.serving(least_architecture(source))
        codes = [f"compute_{sm},code=sm_{sm}" for sm in served]
        codes.append(f"compute_{served[-1]},code=compute_{served[-1]}")  # PTX, for newer GPUs.
        if source.match("*_sm90a.cu"):
            codes = ["compute_90a,code=sm_90a"]
        macros = [f"-DPK_{name}={self.has(name):d}" for name in _FEATURES]
        return [*(f"-gencode=arch={c}" for c in codes), *macros, f"-DPK_NEWEST_SM={served[-1]}"]

    def warnings(self, extensions: Iterable[Extension], paddle_cuda: str | None) -> Iterator[str]:
        yield from (*self.dropped, *(f"this nvcc leaves out {what}" for what in self.left_out()))
        for extension, sm in product(extensions, self.architectures):
            if sm < (least := extension.least_architecture):
                yield f"sm_{sm} is dropped for {extension.name}, whose kernels need sm_{least}"
        if paddle_cuda and not paddle_cuda.startswith(f"{int(self.release)}."):
            yield (
                f"the toolkit is CUDA {self.release}, but Paddle was built with {paddle_cuda}; "
                "the driver must support both. CUDA_HOME selects another"
            )


def describe(feature: str) -> str:
    release, _, what = _FEATURES[feature]
    return f"{what} (nvcc {release} or newer)"


def find_toolchain(present: Iterable[int] | None) -> Toolchain:
    """`present` holds the architectures of this machine's GPUs. None leaves CUDA out."""
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(cxx[0]):
        raise BuildError(f"no C++ compiler: {cxx[0]} was not found. Install g++, or set CXX.")
    versions = run([*cxx, "--version"], "asking the C++ compiler's version")
    if present is None:
        return Toolchain([*cxx, "-pthread"], cxx, versions)
    wanted = choose_architectures(os.environ.get("PADDLE_CUDA_ARCH_LIST", ""), present)
    home = os.environ.get("CUDA_HOME")
    search = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    if not (nvcc := shutil.which("nvcc", path=search)):
        searched = f"under CUDA_HOME ({home})" if home else "on PATH or under /usr/local/cuda"
        raise BuildError(
            f"the GPU kernels need nvcc, which was not found {searched}. Install the CUDA toolkit "
            "and set CUDA_HOME to it, or install the CPU-only paddlepaddle."
        )
    # In CXX the compiler comes after any launcher, such as ccache, and before any options.
    driver = [nvcc, "-ccbin", [*filter(None, map(shutil.which, cxx))][-1]]
    # nvcc may be a wrapper script, and conda keeps headers elsewhere, so ask it where they are.
    queries = ("--dryrun -E -x cu /dev/null", "--version", "--list-gpu-arch")
    plan, version, known = (run([*driver, *words.split()], f"nvcc {words}") for words in queries)
    folders = {
        "home": Path(re.findall(r"_HERE_=(.*)", plan)[0]).resolve().parent,
        "include": sorted(set(re.findall(r'"-(?:I|isystem" ")([^"]+)', plan))),
        "lib": [path for path in re.findall(r'"-L([^"]+)', plan) if "/stubs" not in path],
    }
    release = float(re.findall(r"release ([\d.]+)", version)[0])
    kept, dropped = keep_servable(wanted, [*map(int, re.findall(r"compute_(\d+)", known))])
    return Toolchain(driver, cxx, versions + version, release, kept, dropped, folders)


def choose_architectures(setting: str, present: Iterable[int]) -> tuple[int, ...]:
    """The setting ("8.0;9.0" or "80 90") wins over the GPUs present, and those over the default."""
    listed = []
    for word in re.findall(r"[^\s;,]+", setting):
        if not (match := re.fullmatch(r"(\d+)\.?(\d)(\+PTX)?", word)):
            raise BuildError(f'PADDLE_CUDA_ARCH_LIST must be like "8.0;9.0", got {word!r} in it')
        listed.append(int(match[1] + match[2]))
    return tuple(sorted(set(listed or present))) or DEFAULT_ARCHITECTURES


def keep_servable(wanted: Sequence[int], known: Sequence[int]) -> tuple[tuple[int, ...], list[str]]:
    """The architectures to build, given those that nvcc knows, and a warning for each change."""
    servable = [sm for sm in known if sm >= LEAST_ARCHITECTURE]
    reasons = ("this nvcc cannot compile for it", f"the kernels need sm_{LEAST_ARCHITECTURE}")
    dropped = (sm for sm in wanted if sm not in servable)
    warnings = [f"sm_{sm} is dropped: {reasons[sm < LEAST_ARCHITECTURE]}" for sm in dropped]
    if kept := tuple(sm for sm in wanted if sm in servable):
        return kept, warnings
    if older := max((sm for sm in servable if sm < wanted[-1]), default=None):
        return (older,), [*warnings, f"building for sm_{older}, whose PTX newer GPUs can run"]
    raise BuildError(
        f"no architecture is left ({'; '.join(warnings)}). Set PADDLE_CUDA_ARCH_LIST to "
        "others, or CUDA_HOME to another toolkit."
    )


def default_jobs() -> int:
    if (setting := os.environ.get("MAX_JOBS", "")).isdecimal() and int(setting):
        return int(setting)
    gibibytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30
    return max(1, min(len(os.sched_getaffinity(0)), gibibytes // 2))
