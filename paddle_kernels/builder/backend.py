"""The hooks that pip calls to install from source (PEP 517 and 660)."""

from importlib.util import find_spec
from pathlib import Path

from .archives import write_sdist, write_wheel
from .cli import compile_extensions, parse, reporting_errors

_DEFAULTS = parse(["bdist_wheel"])


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:
    return ["wheel", "tomli; python_version < '3.11'"]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if not _DEFAULTS.jit and find_spec("paddle") is None:
        raise SystemExit(
            "error: paddle-kernels is compiled against your Paddle, and this build sees none. "
            "Install Paddle first, then pass --no-build-isolation to pip. Or set "
            "PADDLE_KERNELS_JIT=1, to compile on first use."
        )
    return get_requires_for_build_editable()


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    with reporting_errors(), compile_extensions(_DEFAULTS) as libraries:
        return write_wheel(libraries, Path(wheel_directory), _DEFAULTS.build_dir).name


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    """Extensions compile on first use, and so follow the checkout as its Python does."""
    with reporting_errors(), compile_extensions(parse(["bdist_wheel", "--jit"])) as libraries:
        return write_wheel(libraries, Path(wheel_directory), _DEFAULTS.build_dir, True).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return write_sdist(Path(sdist_directory), _DEFAULTS.build_dir).name
