"""Hands the steps of a build to Ninja, which runs those whose inputs have changed."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .extensions import EXTENSIONS, checksum
from .process import BuildError, locked, run, tell
from .tools import provide


class Step(NamedTuple):
    """A command that runs in the build folder. A compiler lists its sources in `product`.d."""

    product: str  # Its name holds a digest of all else that decides its content.
    command: Sequence[str]
    description: str
    seconds: float  # Roughly, on one core.
    inputs: Sequence["Step"] = ()


@contextmanager
def made(goals: Iterable[Step], notes: Iterable[str], build_dir: Path, jobs: int) -> Iterator[None]:
    """The products stay as they are until the context ends."""
    for note in notes:
        tell(f"warning: {note}")
    steps = {step.product: step for goal in goals for step in (*goal.inputs, goal)}.values()
    program = shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja")
    ninja = [program or str(provide("ninja", "bin/ninja", build_dir)), f"-j{jobs}"]
    with locked(build_dir) as lock:
        _write_plan(steps, build_dir)
        with _trusting_contents([build_dir / step.product for step in steps], build_dir):
            plan = run([*ninja, "-n"], "planning the build", build_dir)
            if times := [step.seconds for step in steps if f" {step.description}\n" in plan]:
                tell(f"This takes about {max(1, round(sum(times) / jobs / 60))} min")
                # Ninja shares the lock, so a killed build's compilers end before the next start.
                if subprocess.call(ninja, cwd=build_dir, stdout=2, pass_fds=[lock]):
                    raise BuildError("the build failed; the compiler's output is above")
        yield


def _write_plan(steps: Iterable[Step], build_dir: Path) -> None:
    # Ninja runs commands in a shell, so that sees our own names alone; xargs reads the arguments.
    plan = "rule run\n  command = xargs --null --arg-file=$out.args nice -n 0\n"
    plan += "  generator = 1\n"  # Ignores Ninja's log, which another version of it would discard.
    for step in steps:
        (build_dir / f"{step.product}.args").write_bytes(b"\0".join(map(os.fsencode, step.command)))
        plan += f"build {step.product}: run {' '.join(other.product for other in step.inputs)}\n"
        plan += f"  description = {step.description}\n"
        plan += "" if "-shared" in step.command else f"  depfile = {step.product}.d\n"
    (build_dir / "build.ninja").write_text(plan)


@contextmanager
def _trusting_contents(products: list[Path], build_dir: Path) -> Iterator[None]:
    """Ninja goes by times, which miss a damaged product and a source replaced by an older file."""
    listing, known, last_start, start = build_dir / "checksums.json", {}, 0.0, time.time()
    with suppress(FileNotFoundError, ValueError):
        last_start, known = json.loads(listing.read_text())
    sources = {str(file): checksum(file) for e in EXTENSIONS.values() for file in e.files()}
    changed = (name for name in sources if known.get(name, sources[name]) != sources[name])
    if any(os.path.getmtime(name) < last_start for name in changed):
        known = {}
    for product in filter(Path.exists, products):
        if checksum(product) != known.get(product.name):
            product.unlink()
    try:
        yield
    finally:
        known |= {product.name: checksum(product) for product in filter(Path.exists, products)}
        listing.write_text(json.dumps([start, known | sources]))
