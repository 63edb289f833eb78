"""The convolution's `activation` argument."""


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f'causal_conv1d: activation must be None, "silu" or "swish", got {activation!r}'
        )
    return activation is not None
