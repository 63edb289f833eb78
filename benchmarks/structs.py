"""The C structs, for ctypes."""

import ctypes
import re
from typing import Any

from paddle_kernels.builder.library import standalone_header


def read_structs() -> dict[str, Any]:
    """Mirrors the headers' structs, so that the two cannot drift apart."""
    types: dict[str, Any] = {
        "int64_t": ctypes.c_int64,
        "double": ctypes.c_double,
        "void*": ctypes.c_void_p,
    }
    text = re.sub(r"//.*", "", standalone_header())
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL):
        fields = [
            (name, types[kind] * int(count) if count else types[kind])
            for kind, names in re.findall(r"(\S+) ([^;]+);", body)
            for name, count in re.findall(r"(\w+)(?:\[(\d+)\])?", names)
        ]
        types[struct] = type(struct, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        types[f"{struct}*"] = ctypes.POINTER(types[struct])
    return types
