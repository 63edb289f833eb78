"""PyPI's packages that only a build needs. One that is not installed goes to the build folder."""

import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from .process import BuildError, locked, run

CUTLASS = "nvidia-cutlass==4.2.0.0"


def provide(requirement: str, part: str, build_dir: Path) -> Path:
    """Returns a file or folder of the package, given as `name` or `name==version`."""
    name, _, version = requirement.partition("==")
    for installed in distributions(name=name):
        found = Path(str(installed.locate_file(part)))
        if found.exists() and version in ("", installed.version):
            return found
    folder, arguments = build_dir / "tools", ["install", "--no-deps", requirement]
    package = folder / f"{name}{version}"
    with locked(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not package.exists():
            try:
                run([sys.executable, "-m", "pip", *arguments, "--target", f"{scratch}/new"], "pip")
            except BuildError as error:
                raise BuildError(
                    f"{error}\nThe build needs {name}, which could not be downloaded. "
                    f"Install it first: pip {' '.join(arguments)}"
                ) from None
            Path(scratch, "new").rename(package)
    return package / part
