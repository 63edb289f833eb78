"""The hooks that pip calls to install from source (PEP 517 and 660)."""

from importlib.util import find_spec

from .cli import main, parse


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:
    return ["wheel", "tomli; python_version < '3.11'"]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if not parse(["bdist_wheel"]).jit and find_spec("paddle") is None:
        raise SystemExit(
            "error: paddle-kernels is compiled against your Paddle, and this build sees none. "
            "Install Paddle first, then pass --no-build-isolation to pip. Or set "
            "PADDLE_KERNELS_JIT=1, to compile on first use."
        )
    return get_requires_for_build_editable()


def build_wheel(wheel_directory: str, *_: object, **__: object) -> str:
    return main(["bdist_wheel", "--dist-dir", wheel_directory]).name


def build_editable(wheel_directory: str, *_: object, **__: object) -> str:
    """Extensions compile on first use, and so follow the checkout as its Python does."""
    return main(["bdist_wheel", "--jit", "--dist-dir", wheel_directory], editable=True).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return main(["sdist", "--dist-dir", sdist_directory]).name
