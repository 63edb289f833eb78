"""The C entry points, called without a binding."""

import ctypes
import re

import pytest

from benchmarks.structs import read_structs
from paddle_kernels._runtime.loading import native
from paddle_kernels.builder.extensions import EXTENSIONS

UNSUPPORTED_DTYPE = -2
ENTRY = re.compile(r"PK_EXPORT int (\w+)_cpu\(const (\w+)\*")
ENTRIES = {
    entry: (name, struct)
    for name, extension in EXTENSIONS.items()
    for entry, struct in ENTRY.findall(extension.header.read_text())
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("dtype", [-1, 7, 2**32])
def test_unknown_dtype_is_refused(device, entry, dtype):
    (name, struct), types = ENTRIES[entry], read_structs()
    library = ctypes.CDLL(native(name).__file__)
    function = getattr(library, f"{entry}_{'cuda' if device == 'gpu' else 'cpu'}")
    memory = ctypes.create_string_buffer(64)
    fields = [field for field, kind in types[struct]._fields_ if kind is types["pk_tensor"]]
    assert fields
    for field in fields:
        params = types[struct](**{field: types["pk_tensor"](ctypes.addressof(memory), dtype)})
        status = function(ctypes.byref(params), ctypes.byref(types["pk_launch"]()))
        assert status == UNSUPPORTED_DTYPE, field
