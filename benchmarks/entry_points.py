"""Calls the kernels' C entry points on PyTorch tensors."""

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from paddle_kernels.builder.library import standalone_header

from .library import build_library
from .structs import read_structs

_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.int32,
    torch.int64,
    torch.uint8,
)
_NEEDS_WORKSPACE = -1


class Kernels:
    def __init__(self, library: Path | None) -> None:
        major, minor = torch.cuda.get_device_capability()
        self._library = ctypes.CDLL(str((library or build_library([10 * major + minor])).resolve()))
        self._types = read_structs()
        self._struct_names = dict(
            re.findall(r"pk_(\w+)_cuda\(\s*const (\w+)\*", standalone_header())
        )

    def checkpoint_floats(self, **fields: object) -> int:
        function = self._library.pk_scan_checkpoint_floats_cuda
        function.restype = ctypes.c_int64
        return function(ctypes.byref(self._struct("pk_scan_params", fields)))

    def bind(self, entry: str, renewed: Sequence[str] = (), /, **fields: Any) -> Callable[[], None]:
        """Runs pk_ENTRY_cuda once, and returns a function that runs it again.

        That allocates the `renewed` outputs anew. They then lie where the peers' do, which can
        change a time by 2%.
        """
        params = self._struct(self._struct_names[entry], fields)
        launch = self._types["pk_launch"](torch.cuda.current_stream().cuda_stream)
        function = getattr(self._library, f"pk_{entry}_cuda")

        def call() -> None:
            status = function(ctypes.byref(params), ctypes.byref(launch))
            if status == _NEEDS_WORKSPACE:
                # Kept in `fields`, which keeps every tensor alive as long as this function.
                fields["workspace"] = workspace = torch.empty(
                    launch.workspace_bytes, dtype=torch.uint8, device="cuda"
                )
                launch.workspace = workspace.data_ptr()
                status = function(ctypes.byref(params), ctypes.byref(launch))
            if status:
                raise RuntimeError(f"pk_{entry}_cuda failed with status {status}")

        def call_again() -> None:
            outputs = [torch.empty_like(fields[name]) for name in renewed]
            for name, output in zip(renewed, outputs, strict=True):
                getattr(params, name).data = output.data_ptr()
            call()

        call()
        return call_again

    def _struct(self, name: str, fields: dict[str, object]) -> ctypes.Structure:
        struct, kinds = self._types[name](), dict(self._types[name]._fields_)
        for key, value in fields.items():
            if isinstance(value, torch.Tensor) and kinds[key] is ctypes.c_void_p:
                value = value.data_ptr()
            elif value is not None and kinds[key] is self._types["pk_experts"]:
                value = self._experts(value)
            elif isinstance(value, dict):
                value = self._struct(kinds[key].__name__, value)
            elif isinstance(value, torch.Tensor):
                strides = [s * (n > 1) for s, n in zip(value.stride(), value.shape, strict=True)]
                dtype = _DTYPES.index(torch.uint8 if value.dtype == torch.bool else value.dtype)
                value = kinds[key](value.data_ptr(), dtype, (*strides,))
            if value is not None:
                setattr(struct, key, value)
        return struct

    def _experts(self, weights: Any) -> ctypes.Structure:
        """From a stacked tensor, or from the fields of each quantised weight."""
        if isinstance(weights, torch.Tensor):
            return self._struct("pk_experts", {"stacked": weights})
        pointers = ({"values": own["codes"], "scales": own["scales"]} for own in weights)
        each = (self._types["pk_expert"] * len(weights))(
            *(self._struct("pk_expert", own) for own in pointers)
        )
        form = {key: weights[0][key] for key in ("bits", "group_size")}
        return self._struct("pk_experts", {"stacked": weights[0]["scales"], "each": each, **form})
