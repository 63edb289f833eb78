"""Enough of Paddle to build and load the toy. A build imports Paddle 4 times, for seconds each."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

from setuptools import Extension
from setuptools.command.build_ext import build_ext

__version__, version = "0.0.0", SimpleNamespace(commit="0" * 40)
Tensor = dtype = object
_C_ops = base = is_grad_enabled = sys.modules["paddle.base.framework"] = MagicMock()


def is_compiled_with_cuda():
    return False


def _extension(extra_compile_args, **options):
    return Extension("", extra_compile_args=extra_compile_args["cxx"], **options)


cpp_extension = MagicMock(CppExtension=_extension, BuildExtension=build_ext)
sys.modules["paddle.utils"] = sys.modules[__name__]
sys.modules["paddle.utils.cpp_extension"] = cpp_extension
