"""Finds the compilers, and decides the architectures and flags."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .extensions import LEAST_ARCHITECTURE, SOURCE_ROOT, Extension
from .process import BuildError, run

DEFAULT_ARCHITECTURES = (75, 80, 90)
_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: str
    architectures: tuple[int, ...]  # Ascending; 90 is sm_90.
    warnings: tuple[str, ...] = field(default=(), repr=False)

    @property
    def release(self) -> str:
        return re.findall(r"release ([\d.]+)", self.version)[0]

    @property
    def nvcc(self) -> str:
        return str(self.home / "bin" / "nvcc")

    @property
    def include_dirs(self) -> list[Path]:
        # CUDA 13 keeps Thrust, which Paddle's headers include, where only nvcc looks.
        return [self.home / "include", self.home / "include" / "cccl"]

    @property
    def defines(self) -> list[str]:
        return [f"-DPK_NEWEST_SM={self.architectures[-1]}"]

    @property
    def has_wgmma(self) -> bool:
        """Whether the sources named *_sm90a.cu are built, which takes CUDA 12."""
        return 90 in self.architectures and "release 11." not in self.version

    def command(self, sm90a: bool = False) -> list[str]:
        newest = self.architectures[-1]
        codes = [f"compute_{sm},code=sm_{sm}" for sm in self.architectures]
        codes.append(f"compute_{newest},code=compute_{newest}")  # PTX, for newer GPUs.
        return [
            self.nvcc,
            *("-std=c++17", "-O3", "--extended-lambda", "--expt-relaxed-constexpr"),
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            *(
                f"-gencode=arch={code}"
                for code in (["compute_90a,code=sm_90a"] if sm90a else codes)
            ),
            f"-DPK_WGMMA={self.has_wgmma:d}",
            *self.defines,
        ]


def _is_sm90a(source: Path) -> bool:
    return source.name.endswith("_sm90a.cu")


@dataclass(frozen=True)
class Toolchain:
    cxx: tuple[str, ...]
    cxx_version: str
    cuda: Cuda | None

    def kernel_sources(self, extension: Extension) -> list[Path]:
        sources = extension.kernel_sources(self.cuda is not None)
        return [s for s in sources if not _is_sm90a(s) or (self.cuda and self.cuda.has_wgmma)]

    def serving(self, extension: Extension) -> "Toolchain":
        """Without the architectures that the extension cannot serve, but never with none."""
        if not self.cuda:
            return self
        least = extension.least_architecture
        served = tuple(sm for sm in self.cuda.architectures if sm >= least) or (least,)
        return replace(self, cuda=replace(self.cuda, architectures=served))

    def compilations(self, extensions: Iterable[Extension]) -> dict[Path, "Toolchain"]:
        """Each kernel source once, with what compiles it."""
        return {s: self.serving(e) for e in extensions for s in self.kernel_sources(e)}

    def warnings(self, extensions: Iterable[Extension]) -> list[str]:
        if not self.cuda:
            return []
        return [*self.cuda.warnings] + [
            f"sm_{sm} is dropped for {e.name}, whose kernels need sm_{e.least_architecture}"
            for e in extensions
            for sm in self.cuda.architectures
            if sm < e.least_architecture
        ]

    def command(self, source: Path) -> list[str]:
        """Compiles a kernel source, given `-c SOURCE -o OBJECT` after it."""
        if self.cuda and source.suffix == ".cu":
            return [*self.cuda.command(_is_sm90a(source)), f"-I{SOURCE_ROOT}"]
        return [
            *self.cxx,
            *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", "-fopenmp-simd"),
            # Lets loops with comparisons and square roots vectorise; values are not affected.
            *("-fno-trapping-math", "-fno-math-errno"),
            f"-I{SOURCE_ROOT}",
        ]

    def version(self, source: Path) -> str:
        return self.cuda.version if self.cuda and source.suffix == ".cu" else self.cxx_version


def find_toolchain(cuda: Cuda | None) -> Toolchain:
    cxx = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    if not shutil.which(cxx[0]):
        raise BuildError(f"no C++ compiler: {cxx[0]} was not found. Install g++, or set CXX.")
    return Toolchain(cxx, run([*cxx, "--version"], "asking the C++ compiler's version"), cuda)


def find_cuda(present: Iterable[int]) -> Cuda:
    """`present` holds the architectures of this machine's GPUs."""
    wanted = choose_architectures(os.environ.get("PADDLE_CUDA_ARCH_LIST", ""), present)
    if home := os.environ.get("CUDA_HOME"):
        nvcc, searched = shutil.which(Path(home, "bin", "nvcc")), f"under CUDA_HOME ({home})"
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        searched = "on PATH or under /usr/local/cuda"
    if not nvcc:
        raise BuildError(
            f"the GPU kernels need nvcc, which was not found {searched}. Install the CUDA toolkit "
            "and set CUDA_HOME to it, or install the CPU-only paddlepaddle."
        )
    # The nvcc on PATH may be a wrapper script, so ask it where it really lives.
    plan = run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], "asking nvcc for its location")
    binaries = re.findall(r"^#\$ _HERE_=(.*)$", plan, re.MULTILINE)[0]
    version = run([nvcc, "--version"], "asking nvcc's version")
    listing = run([nvcc, "--list-gpu-arch"], "asking nvcc for its architectures")
    known = [int(sm) for sm in re.findall(r"compute_(\d+)", listing)]
    return Cuda(Path(binaries).resolve().parent, version, *keep_servable(wanted, known))


def choose_architectures(setting: str, present: Iterable[int]) -> tuple[int, ...]:
    """The setting ("8.0;9.0" or "80 90") wins over the GPUs present, and those over the default."""
    listed = []
    for word in re.findall(r"[^\s;,]+", setting):
        match = re.fullmatch(r"(\d+)\.?(\d)(\+PTX)?", word)
        if not match:
            raise BuildError(f'PADDLE_CUDA_ARCH_LIST must be like "8.0;9.0", got {word!r} in it')
        listed.append(int(match[1] + match[2]))
    return tuple(sorted(set(listed or present))) or DEFAULT_ARCHITECTURES


def keep_servable(
    wanted: Sequence[int], known: Sequence[int]
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The architectures to build, given those that nvcc knows, and a warning for each change."""
    servable = [sm for sm in known if sm >= LEAST_ARCHITECTURE]
    kept = [sm for sm in wanted if sm in servable]
    warnings = [
        f"sm_{sm} is dropped: "
        + (
            f"the kernels need sm_{LEAST_ARCHITECTURE} or newer"
            if sm < LEAST_ARCHITECTURE
            else "this nvcc cannot compile for it"
        )
        for sm in wanted
        if sm not in servable
    ]
    if not kept and (older := [sm for sm in servable if sm < wanted[-1]]):
        kept = [max(older)]
        warnings.append(f"building for sm_{kept[0]}, whose PTX newer GPUs can run")
    if not kept:
        raise BuildError(
            f"no architecture is left ({'; '.join(warnings)}). Set PADDLE_CUDA_ARCH_LIST to "
            "others, or CUDA_HOME to another toolkit."
        )
    return tuple(kept), tuple(warnings)


def default_jobs() -> int:
    if (setting := os.environ.get("MAX_JOBS", "")).isdecimal() and int(setting):
        return int(setting)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))
