"""Child processes, locks, and what the builder tells its user."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

LOCK_FILE = ".paddle_kernels.lock"


class BuildError(Exception):
    """Its message is all that the user needs; no traceback is shown."""


def tell(message: str) -> None:
    """Of a job's ranks, only the first prints."""
    if (os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK") or "0") == "0":
        print(message, file=sys.stderr, flush=True)


def run(
    command: Sequence[str | Path],
    purpose: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Returns what the command printed, or raises with it."""
    try:
        return subprocess.check_output(
            command, cwd=cwd, env=env, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{purpose} failed (status {error.returncode}):\n{error.output}") from None
    except OSError as error:
        raise BuildError(f"{purpose} failed: cannot run {command[0]}: {error.strerror}") from None


@contextmanager
def locked(directory: Path) -> Iterator[int]:
    """Creates and locks a directory, until all processes that hold the descriptor let go or end."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOCK_FILE).open("a") as file:  # NFS locks only a file open for writing.
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
