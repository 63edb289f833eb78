"""What this machine has, and what each extension can do on it. Compiles and loads nothing."""

import platform
from dataclasses import dataclass, field
from typing import Any

from .. import __version__
from .._runtime.loading import REBUILD, installed_folder
from ..builder.build import gpu_architectures, import_paddle, paddles_toolchain, record_for
from ..builder.extensions import EXTENSIONS, FLOATS, Extension
from ..builder.jit import cache_dir, cached_path
from ..builder.layout import MARKER
from ..builder.process import BuildError, run
from ..builder.record import LIBRARY, Record, Runtime, damage
from ..builder.toolchain import Toolchain, find_toolchain


@dataclass
class Status:
    """`state`: installed, cached, on first use, buildable, not buildable, incompatible, damaged."""

    name: str
    state: str
    architectures: list[int] = field(default_factory=list)
    dtypes: dict[str, list[str]] = field(default_factory=dict)  # For "cpu" and "gpu".
    reason: str | None = None
    fix: str | None = None
    left_out: list[str] = field(default_factory=list)  # For want of a newer toolkit.


def gather() -> dict[str, Any]:
    problems: list[str] = []

    def attempt(query: Any, is_needed: bool = True) -> Any:
        try:
            return query()
        except BuildError as error:
            if is_needed:
                problems.append(str(error))
            return None

    runtime = Runtime.current() if attempt(import_paddle) else None
    toolchain = attempt(paddles_toolchain) if runtime else None
    present = gpu_architectures() if runtime and runtime.cuda else []
    cuda = attempt(lambda: find_toolchain(present), is_needed=False)
    compilers = attempt(lambda: find_toolchain(None), is_needed=False)
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    listing = attempt(lambda: run(query, "asking the driver"), is_needed=False) or ""
    gpus = [line.split(", ", 1) for line in listing.splitlines() if ", " in line]
    warnings = (
        [*toolchain.warnings(EXTENSIONS.values(), runtime.cuda)] if runtime and toolchain else []
    )
    if gpus and runtime and not runtime.cuda:
        warnings.append("this Paddle is for the CPU alone; the GPU needs paddlepaddle-gpu")
    obstacle = problems[0] if problems else None
    return {
        "paddle_kernels": __version__,
        "python": platform.python_version(),
        "paddle": runtime and runtime.paddle,
        "paddle_cuda": runtime and runtime.cuda,
        "compiler": compilers and compilers.versions.splitlines()[0],
        "toolkit": cuda and f"{cuda.release} in {cuda.folders['home']}",
        "driver": gpus[0][0] if gpus else None,
        "gpus": [name for _, name in gpus],
        "gpu_architectures": present,
        "cache": str(cache_dir()),
        "warnings": warnings,
        "extensions": [
            vars(_status(extension, runtime, toolchain, obstacle, present))
            for extension in EXTENSIONS.values()
        ],
    }


def _status(
    extension: Extension,
    runtime: Runtime | None,
    toolchain: Toolchain | None,
    obstacle: str | None,
    present: list[int],
) -> Status:
    name, folder = extension.name, installed_folder(extension.name)
    if folder and not (folder / MARKER).exists():
        fix = "python setup_ops.py install, after uninstalling it if it is another package's"
        return Status(name, "incompatible", reason=f"{folder} is another build", fix=fix)
    if runtime and folder and (folder / LIBRARY).exists():
        if harm := damage(folder / LIBRARY):
            return Status(name, "damaged", reason=harm, fix=REBUILD)
        record = Record.of(folder / LIBRARY)
        status = Status(name, "installed")
        if mismatch := record.mismatch():
            status = Status(name, "incompatible", reason=mismatch, fix=REBUILD)
    elif toolchain is None:
        reason, _, fix = str(obstacle).rpartition(". ")
        return Status(name, "not buildable", reason=reason or fix, fix=fix if reason else None)
    else:
        record = record_for(extension, toolchain)
        if not folder:
            fix = f"python setup_ops.py install --only {name}, or paddle_kernels.load({name!r})"
            status = Status(name, "buildable", reason="not installed", fix=fix)
        elif not (cached := cached_path(extension, toolchain)).parent.exists():
            status = Status(name, "on first use")
        elif harm := damage(cached):
            status = Status(
                name, "damaged", reason=harm, fix="none; its next use compiles it again"
            )
        else:
            status = Status(name, "cached")

    status.architectures = built = record.architectures
    status.left_out = record.left_out
    status.dtypes = {"cpu": list(FLOATS), "gpu": []}
    oldest = min(present or built, default=0)
    if built and built[0] <= oldest:
        has_bfloat16 = min(built[-1], min(present, default=80)) >= 80
        status.dtypes["gpu"] = [d for d in extension.gpu_dtypes if d != "bfloat16" or has_bfloat16]
    elif built and not status.reason:
        status.reason = f"this GPU is sm_{oldest}, older than the build"
        status.fix = f"PADDLE_CUDA_ARCH_LIST={oldest / 10} {REBUILD}"
        if oldest < extension.least_architecture:
            status.fix = f"use a GPU of sm_{extension.least_architecture} or newer"
    return status


def as_text(report: dict[str, Any]) -> str:
    def listed(items: list[Any], prefix: str = "") -> str:
        return " ".join(f"{prefix}{item}" for item in items) or "-"

    devices = f"CUDA {report['paddle_cuda']}" if report["paddle_cuda"] else "CPU only"
    gpus = ", ".join(report["gpus"])
    if report["gpu_architectures"]:
        gpus += f" ({listed(report['gpu_architectures'], 'sm_')})"
    facts = {
        "paddle-kernels": report["paddle_kernels"],
        "Python": report["python"],
        "Paddle": report["paddle"] and f"{report['paddle']} ({devices})",
        "Compiler": report["compiler"],
        "CUDA toolkit": report["toolkit"],
        "Driver": report["driver"],
        "GPU": gpus,
        "Cache": report["cache"],
    }
    rows = [["Extension", "State", "Architectures", "CPU dtypes", "GPU dtypes"]]
    notes = [f"warning: {warning}" for warning in report["warnings"]]
    for status in (Status(**fields) for fields in report["extensions"]):
        dtypes = (listed(status.dtypes.get(device, [])) for device in ("cpu", "gpu"))
        rows.append([status.name, status.state, listed(status.architectures, "sm_"), *dtypes])
        if status.reason:
            notes.append(f"{status.name}: {status.reason}")
            notes += [f"  fix: {status.fix}"] if status.fix else []
    left_out = (what for status in report["extensions"] for what in status["left_out"])
    notes += [f"left out of the build: {what}" for what in dict.fromkeys(left_out)]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    sections = (
        [f"{name:<16}{value or 'not found'}" for name, value in facts.items()],
        ["".join(map(str.ljust, row, widths)).rstrip() for row in rows],
        notes,
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
