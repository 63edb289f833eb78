"""The `activation` argument of the convolution, and of the products."""

_EPILOGUES = (None, "relu", "gelu", "silu")  # As in ops/gemm/weight_only.h.


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f'causal_conv1d: activation must be None, "silu" or "swish", got {activation!r}'
        )
    return activation is not None


def epilogue_code(op: str, activation: str | None) -> int:
    if activation not in _EPILOGUES:
        raise ValueError(f"{op}: activation must be relu, gelu, silu or None, got {activation!r}")
    return _EPILOGUES.index(activation)
