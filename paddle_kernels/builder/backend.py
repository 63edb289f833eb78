"""The hooks that pip calls to install from source (PEP 517)."""

from importlib.util import find_spec
from pathlib import Path

from .archives import write_sdist, write_wheel
from .cli import compile_extensions, parse, reporting_errors
from .layout import DIST_INFO, METADATA


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if not parse(["bdist_wheel"]).jit and find_spec("paddle") is None:
        raise SystemExit(
            "error: paddle-kernels is compiled against your Paddle, and this build sees none. "
            "Install Paddle first, then pass --no-build-isolation to pip. Or set "
            "PADDLE_KERNELS_JIT=1, to compile on first use."
        )
    return []


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    Path(metadata_directory, DIST_INFO).mkdir()
    Path(metadata_directory, DIST_INFO, "METADATA").write_text(METADATA)
    return DIST_INFO


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    with reporting_errors(), compile_extensions(parse(["bdist_wheel"])) as libraries:
        return write_wheel(libraries, Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return write_sdist(Path(sdist_directory)).name
