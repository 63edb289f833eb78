"""Hands the steps of a build to Ninja, which runs those whose inputs have changed."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .extensions import checksum
from .process import BuildError, run
from .tools import provide

# Ninja runs its commands in a shell, so it gets our own file names alone, and xargs the arguments.
_RULE = "rule run\n  command = xargs --null --arg-file=$out.args env\n"


@dataclass(frozen=True)
class Step:
    """A command that runs in the build folder. It lists its sources in `product`.d."""

    product: str  # Its name holds a digest of all else that decides its content.
    command: Sequence[str | Path]
    description: str
    seconds: float  # Roughly, on one core.
    inputs: Sequence["Step"] = ()
    has_depfile: bool = True


def make(
    steps: Sequence[Step],
    sources: Iterable[Path],
    build_dir: Path,
    lock: int,
    jobs: int,
    progress: Callable[[str], None],
) -> None:
    """Ninja inherits `lock`, so the compilers of a killed build end before another starts."""
    # The environment need not be active.
    program = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    ninja = [program or str(provide("ninja", "bin/ninja", build_dir)), f"-j{jobs}"]
    needed = {step.product: step for last in steps for step in (*last.inputs, last)}
    _write_plan(needed.values(), build_dir)
    with _trusting_contents(sources, needed, build_dir):
        plan = run([*ninja, "-n"], "planning the build", build_dir)
        if times := [step.seconds for step in needed.values() if f" {step.description}\n" in plan]:
            seconds = max(sum(times) / min(jobs, len(os.sched_getaffinity(0))), *times)
            progress(f"This takes about {max(1, round(seconds / 60))} min")
        output = []
        with subprocess.Popen(
            ninja,
            cwd=build_dir,
            pass_fds=[lock],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                output.append(line)
                if line.rstrip().endswith(tuple(step.description for step in needed.values())):
                    progress(line.rstrip())
    (build_dir / "build.log").write_text("".join(output), "utf-8")
    if process.returncode:
        raise BuildError("the build failed:\n" + "".join(output))


def _write_plan(steps: Iterable[Step], build_dir: Path) -> None:
    plan = [_RULE]
    (build_dir / "objects").mkdir(exist_ok=True)
    for step in steps:
        (build_dir / f"{step.product}.args").write_bytes(b"\0".join(map(os.fsencode, step.command)))
        plan += [f"build {step.product}: run {' '.join(other.product for other in step.inputs)}"]
        plan += [f"  description = {step.description}"]
        plan += [f"  depfile = {step.product}.d"] * step.has_depfile
    (build_dir / "build.ninja").write_text("\n".join(plan) + "\n")


@contextmanager
def _trusting_contents(
    sources: Iterable[Path], products: Iterable[str], build_dir: Path
) -> Iterator[None]:
    """Ninja goes by times, which miss a damaged product and a source replaced by an older file."""
    listing, known, last_start, start = build_dir / "checksums.json", {}, 0.0, time.time()
    with suppress(FileNotFoundError, ValueError):
        last_start, known = json.loads(listing.read_text())
    current = {str(source): checksum(source) for source in sources}
    changed = (name for name in current if known.get(name, current[name]) != current[name])
    if any(os.path.getmtime(name) < last_start for name in changed):
        known = {}
    files = [build_dir / f"{product}{suffix}" for product in products for suffix in ("", ".d")]
    for file in filter(Path.exists, files):
        if checksum(file) != known.get(file.name):
            file.unlink()
    try:
        yield
    finally:
        current |= {file.name: checksum(file) for file in filter(Path.exists, files)}
        listing.write_text(json.dumps([start, known | current]))
