"""Finds the compilers, and decides the architectures and flags."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .extensions import LEAST_ARCHITECTURE, SOURCE_ROOT, Extension, least_architecture
from .process import BuildError, run

DEFAULT_ARCHITECTURES = (75, 80, 90)
_BYTES_PER_JOB = 2 << 30
# Each is the macro PK_NAME in the kernels, and has the first toolkit that can compile it.
_FEATURES = {
    "WGMMA": ((12, 0), "the attention kernel for Hopper"),
    "CLUSTERS": ((12, 1), "the use of clusters in wide norms and of bulk prefetch in the softmax"),
}
_NVCC_FLAGS = (
    *("-std=c++17", "-O3", "--extended-lambda", "--expt-relaxed-constexpr"),
    "-Xcompiler=-fPIC,-fvisibility=hidden",
)
_CPU_FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", "-fopenmp-simd"),
    # Lets loops with comparisons and square roots vectorise; values are not affected.
    *("-fno-trapping-math", "-fno-math-errno"),
)


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: str
    architectures: tuple[int, ...]  # Ascending; 90 is sm_90.
    warnings: tuple[str, ...] = field(default=(), repr=False)
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()

    @property
    def release(self) -> str:
        return re.findall(r"release ([\d.]+)", self.version)[0]

    def has(self, feature: str) -> bool:
        release = tuple(map(int, self.release.split(".")))
        return release >= _FEATURES[feature][0] and self._could_use(feature)

    def _could_use(self, feature: str) -> bool:
        return 90 in self.architectures if feature == "WGMMA" else self.architectures[-1] >= 90

    @property
    def left_out(self) -> list[str]:
        return [
            f"{what}, which needs nvcc {major}.{minor}"
            for feature, ((major, minor), what) in _FEATURES.items()
            if self._could_use(feature) and not self.has(feature)
        ]

    def serving(self, least: int) -> list[int]:
        """The architectures for a source that needs `least`; never none, since it must link."""
        return [sm for sm in self.architectures if sm >= least] or [least]


@dataclass(frozen=True)
class Toolchain:
    cxx: tuple[str, ...]
    cxx_version: str
    cuda: Cuda | None

    def warnings(self, extensions: Iterable[Extension]) -> list[str]:
        if not self.cuda:
            return []
        left_out = (f"nvcc {self.cuda.release} leaves out {what}" for what in self.cuda.left_out)
        return [*self.cuda.warnings, *left_out] + [
            f"sm_{sm} is dropped for {e.name}, whose kernels need sm_{e.least_architecture}"
            for e in extensions
            for sm in self.cuda.architectures
            if sm < e.least_architecture
        ]

    def commands(self, extension: Extension) -> dict[Path, list[str]]:
        """What compiles each kernel source that this toolchain serves, but for the output."""
        commands = {}
        for source in extension.kernel_sources():
            if source.suffix == ".cc":
                commands[source] = [*self.cxx, *_CPU_FLAGS]
            elif self.cuda and not source.stem.endswith("_sm90a"):
                commands[source] = self.nvcc(self.cuda.serving(least_architecture(source)))
            elif self.cuda and self.cuda.has("WGMMA"):
                commands[source] = self.nvcc([90], "a")
        return {s: [*words, f"-I{SOURCE_ROOT}", "-c", str(s)] for s, words in commands.items()}

    def nvcc(self, architectures: Sequence[int], variant: str = "") -> list[str]:
        assert self.cuda
        command = [str(self.cuda.home / "bin" / "nvcc"), *_NVCC_FLAGS]
        command += ["-ccbin", _host_compiler(self.cxx)]
        for sm in architectures:
            command += [f"-gencode=arch=compute_{sm}{variant},code=sm_{sm}{variant}"]
        for sm in architectures[-1:]:
            command += [f"-DPK_NEWEST_SM={sm}"]
            if not variant:  # PTX, for newer GPUs.
                command += [f"-gencode=arch=compute_{sm},code=compute_{sm}"]
        return command + [f"-DPK_{feature}={self.cuda.has(feature):d}" for feature in _FEATURES]

    def version(self, source: Path) -> str:
        return self.cxx_version + (
            self.cuda.version if self.cuda and source.suffix == ".cu" else ""
        )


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
    # That may be a wrapper script, and conda keeps headers elsewhere, so ask nvcc where they are.
    host = ["-ccbin", _host_compiler(find_toolchain(None).cxx)]
    plan = run(
        [nvcc, *host, "--dryrun", "-E", "-x", "cu", os.devnull], "asking nvcc for its folders"
    )
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))

    def folders(*names: str) -> tuple[str, ...]:
        words = shlex.split(" ".join(settings.get(name, "") for name in names))
        paths = (Path(re.sub("^-(I|L|isystem)", "", word)) for word in words)
        return tuple(str(p.resolve()) for p in paths if p.is_absolute() and p.name != "stubs")

    listing = run([nvcc, "--list-gpu-arch"], "asking nvcc for its architectures")
    known = [int(sm) for sm in re.findall(r"compute_(\d+)", listing)]
    return Cuda(
        Path(settings["_HERE_"]).resolve().parent,
        run([nvcc, "--version"], "asking nvcc's version"),
        *keep_servable(wanted, known),
        folders("INCLUDES", "SYSTEM_INCLUDES"),
        folders("LIBRARIES"),
    )


def _host_compiler(cxx: Sequence[str]) -> str:
    """In CXX it comes after a launcher such as ccache, and before options."""
    return [path for path in map(shutil.which, cxx) if path][-1]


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
