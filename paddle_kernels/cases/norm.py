"""The norms."""

from functools import partial

from ..reference.norm import layer_norm_ref, plain_norm_ref, rms_norm_gradient_ref, rms_norm_ref
from .case import Arguments, Case, Choices, Operand, Role, exported


def _plain(choose: Choices, centered: bool) -> Arguments:
    (batch, width, length), rng, dtype = choose.shape, choose.rng, choose.parameter_dtype()
    scale = rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width)
    rows = choose.among((batch, length), (batch * length,), (batch, 1, length, 1))
    arguments = {"x": choose.activation(*rows, width), "scale": choose.parameter(scale, dtype)}
    if centered:
        arguments["bias"] = choose.parameter(rng.normal(0, 0.3, width), dtype)
    return arguments | {"epsilon": 1e-2}


def _fused(choose: Choices, centered: bool) -> Arguments:
    arguments = _plain(choose, centered)
    arguments["weight"] = arguments.pop("scale")
    for name in {"weight", "bias"} & set(arguments):
        arguments[name].optional = True
    shape = arguments["x"].values.shape
    residual = choose.activation(*shape, optional=True)
    residual.dtype = choose.parameter_dtype()
    groups = choose.divisor(shape[-1])
    return arguments | {
        "residual": residual,
        "residual_in_fp32": choose.among(False, True),
        "gate": choose.activation(*shape, optional=True),
        "norm_before_gate": choose.among(centered, not centered),
        "group_size": shape[-1] // groups if groups > 1 else None,
        "weight_offset": choose.among(0.0, 2.0),
    }


def _gradient(choose: Choices) -> Arguments:
    x, scale, epsilon = _plain(choose, centered=False).values()
    invvar = ((x.values**2).sum(-1) / max(len(scale.values), 1) + epsilon) ** -0.5
    dy = Operand(choose.rng.standard_normal(x.values.shape), scale.dtype, Role.PARAMETER)
    saved = Operand(invvar, "float32", Role.CONSTANT)
    return {"x": x, "scale": scale, "invvar": saved, "dy": dy, "epsilon": epsilon}


def _plain_case(module: str, name: str, centered: bool, flat: bool) -> Case:
    return Case(
        f"{module}.{name}",
        [module],
        exported(name, module),
        partial(plain_norm_ref, flat_statistics=flat),
        partial(_plain, centered=centered),
        constant_outputs=(1, 2) if centered else (1,),
        takes_distributed=True,
    )


CASES = [
    *(
        Case(
            name,
            ["fused_ln"],
            exported(name),
            layer_norm_ref if centered else rms_norm_ref,
            partial(_fused, centered=centered),
            roundings=3,
            takes_distributed=True,
        )
        for name, centered in (("rms_norm", False), ("layer_norm", True))
    ),
    _plain_case("fast_ln", "fast_ln", centered=True, flat=False),
    _plain_case("fast_ln", "fast_rms_norm", centered=False, flat=True),
    _plain_case("fused_ln", "fused_ln", centered=True, flat=True),
    _plain_case("fused_ln", "fused_rms_norm", centered=False, flat=False),
    Case(
        "fused_rms_norm_grad_func",
        ["fused_ln"],
        exported("fused_rms_norm_grad_func", "fused_ln"),
        rms_norm_gradient_ref,
        _gradient,
        differentiable=False,
        takes_distributed=True,
    ),
]
