"""What an extension was built for, kept beside its library."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .extensions import checksum

LIBRARY = "_native.so"


@dataclass(frozen=True)
class Runtime:
    """Paddle's C++ interface changes even between patch releases, so all of this must match."""

    paddle: str
    commit: str
    cuda: str | None  # The version that Paddle was built with.
    python: str

    @classmethod
    def current(cls) -> "Runtime":
        import paddle

        has_cuda = paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
        cuda = paddle.version.cuda() if has_cuda else None
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return cls(paddle.__version__, paddle.version.commit, cuda, python)

    def __str__(self) -> str:
        device = f"CUDA {self.cuda}" if self.cuda else "CPU"
        return f"Paddle {self.paddle} ({device}, commit {self.commit[:7]}) on Python {self.python}"


@dataclass(frozen=True)
class Record:
    runtime: Runtime
    toolkit: str | None
    architectures: list[int]
    sources: str  # Their digest.
    left_out: list[str] = field(default_factory=list)  # What the toolkit lacks.
    checksum: str = ""  # Of the library.

    @staticmethod
    def path(library: Path) -> Path:
        return library.with_suffix(".json")

    @classmethod
    def of(cls, library: Path) -> "Record":
        fields = json.loads(cls.path(library).read_text())
        return cls(**fields | {"runtime": Runtime(**fields["runtime"])})

    def write(self, library: Path) -> Path:
        fields = asdict(self) | {"checksum": checksum(library)}
        self.path(library).write_text(json.dumps(fields, indent=1) + "\n")
        return library

    def mismatch(self) -> str | None:
        """Why the library must not be loaded into this process."""
        current = Runtime.current()
        return None if self.runtime == current else f"built for {self.runtime}, not for {current}"


def damage(library: Path) -> str | None:
    """What is wrong with a library or its record. Loading a truncated one kills the process."""
    try:
        expected = Record.of(library).checksum
    except (OSError, ValueError, TypeError, KeyError):
        return f"{Record.path(library)} is missing or unreadable"
    if not library.exists():
        return f"{library} is missing"
    is_intact = expected in ("", checksum(library))  # The first release recorded none.
    return None if is_intact else f"{library} has changed since it was built"
