"""FP8 casts beside the memory floor, products beside cuBLASLt, and a linear layer beside bf16."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import shapes
from .checks import check, normal, poisoned_like, relative_error
from .entry_points import Kernels
from .report import Row
from .timing import Call, floors, measure

_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALINGS = ("tensor", "row", "block", "block2d")
_BLOCK = 128
_RECIPES = {
    "current": ("tensor", "tensor", 1),
    "delayed": ("tensor", "tensor", 1),
    "blockwise": ("block", "block2d", 0),
}
_PRODUCTS = {
    "tensor": ("tensor", "tensor"),
    "row": ("row", "row"),
    "block": ("block", "block2d"),
    "block by block": ("block", "block"),
}
Matrix = dict[str, Any]  # The fields of a pk_fp8_matrix.


def _block(shape: torch.Size, scaling: str) -> tuple[int, int]:
    height = {"tensor": shape[0], "block2d": _BLOCK}.get(scaling, 1)
    return height, _BLOCK if "block" in scaling else shape[1]


def _room(x: Tensor, scaling: str, format: int) -> Matrix:
    grid = [-(-size // step) for size, step in zip(x.shape, _block(x.shape, scaling), strict=True)]
    scales = x.new_zeros(grid[::-1]).T if scaling == "block" else x.new_zeros(grid)  # As bound.
    tensors = {"codes": x.new_zeros(x.shape).byte(), "inverse_scales": scales.float()}
    return {**tensors, "format": format, "scaling": _SCALINGS.index(scaling)}


def _values(m: Matrix) -> Tensor:
    codes, scales = m["codes"].view(_TYPES[m["format"]]).double(), m["inverse_scales"]
    for axis, step in enumerate(_block(codes.shape, _SCALINGS[m["scaling"]])):
        scales = scales.repeat_interleave(step, axis).narrow(axis, 0, codes.shape[axis])
    return codes * scales


def _cast(
    kernels: Kernels,
    x: Tensor,
    scaling: str,
    format: int = 0,
    is_delayed: bool = False,
    **made: Any,
) -> tuple[Call, Matrix, Matrix]:
    """In both directions. `made` has the fields of a norm or SwiGLU."""
    exact = x.double()
    if "up" in made:
        exact = torch.nn.functional.silu(exact) * made["up"]
    if "norm_weight" in made:
        exact = torch.nn.functional.rms_norm(exact, x.shape[1:], made["norm_weight"].double(), 0)
    plain, transposed = _room(x, scaling, format), _room(x.T, scaling, format)
    fields = {"rows": x.shape[0], "columns": x.shape[1], "cast": plain, "transposed": transposed}
    if is_delayed:
        scale = (torch.finfo(_TYPES[format]).max / exact.abs().max()).float()
        fields.update(scale=scale, amax=torch.zeros_like(scale))
    call = kernels.bind("fp8_cast", **fields, **made, x=x)
    for matrix, values in ((plain, exact), (transposed, exact.T)):
        if not relative_error(_values(matrix), values) <= 2 ** (format - 5):
            raise SystemExit(f"error: fp8: the cast by {scaling} is off by more than its rounding")
    return call, plain, transposed


def _product(kernels: Kernels, a: Matrix, b: Matrix) -> Call:
    """a b^T"""
    (rows, inner), columns = a["codes"].shape, len(b["codes"])
    y = poisoned_like(normal(rows, columns))
    call = kernels.bind("fp8_matmul", ["y"], rows=rows, inner=inner, columns=columns, a=a, b=b, y=y)
    check("fp8", {"y": y}, [_values(a) @ _values(b).T])
    return call


def _cublaslt(a: Matrix, b: Matrix) -> Call:
    left, right = (m["codes"].view(_TYPES[m["format"]]) for m in (a, b))
    scales = a["inverse_scales"].T.contiguous().T, b["inverse_scales"].T
    return partial(torch._scaled_mm, left, right.T, *scales, out_dtype=torch.bfloat16)


def cast_rows(kernels: Kernels, _: bool) -> Iterator[Row]:
    for shape in sorted({shape[:2] for shape in shapes.FP8}):
        x = normal(*shape)
        norm = {"norm_weight": normal(shape[1]), "invvar": x.new_empty(shape[0]).float()}
        sources: dict[str, dict[str, Any]] = {
            "": {},
            "RMSNorm, ": norm,
            "SwiGLU, ": {"up": normal(*shape)},
        }
        for source, made in sources.items():
            floor = floors(x, made.get("up", x))["up" in made]
            for form in ("delayed", "block") if made else ("delayed", *_SCALINGS):
                scaling = form.replace("delayed", "tensor")
                ours = _cast(kernels, x, scaling, 0, form == "delayed", **made)[0]
                yield measure(("fp8_cast", "fwd", shape, source + form), ours, floor, {})


def gemm_rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    for shape in shapes.FP8:
        x, weight = normal(*shape[:2]), normal(*shape[1:])
        for label, (left, right) in _PRODUCTS.items():
            a, b = _cast(kernels, x, left)[1], _cast(kernels, weight, right)[2]
            peers = {"cublaslt": _cublaslt(a, b)} if with_peers else {}
            yield measure(("fp8_matmul", "fwd", shape, label), _product(kernels, a, b), None, peers)


def _in_turn(calls: list[Call]) -> object:
    return [call() for call in calls]


def linear_rows(kernels: Kernels, with_peers: bool) -> Iterator[Row]:
    for shape in shapes.FP8[1:3]:
        x, weight, dy = normal(*shape[:2]), normal(*shape[1:]), normal(*shape[::2])
        pairs = (x, weight), (dy, weight.T), (x.T, dy)
        in_bf16: list[Call] = [partial(torch.matmul, *pair) for pair in pairs]
        peers = {"bf16": partial(_in_turn, in_bf16)} if with_peers else {}
        for recipe, (scaling, weight_scaling, gradient_format) in _RECIPES.items():
            cast_x, x8, x8_t = _cast(kernels, x, scaling, 0, recipe == "delayed")
            cast_weight, w8, w8_t = _cast(kernels, weight, weight_scaling)
            cast_dy, dy8, dy8_t = _cast(kernels, dy, scaling, gradient_format, recipe == "delayed")
            products = (_product(kernels, *pair) for pair in ((x8, w8_t), (dy8, w8), (x8_t, dy8_t)))
            ours = partial(_in_turn, [cast_x, cast_weight, cast_dy, *products])
            yield measure(("fp8_linear", "bwd", shape, recipe), ours, None, peers)
