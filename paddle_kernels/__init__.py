"""Fast norm, convolution, scan and attention operators for Paddle, on GPU and CPU."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each name is loaded on first use, so the builder runs before any extension exists and an
# install of some extensions works without the rest.
_MODULES = {
    "rms_norm": "norm",
    "layer_norm": "norm",
    "RMSNorm": "layers",
    "LayerNorm": "layers",
    "causal_conv1d_fn": "conv",
    "causal_conv1d_update": "conv",
    "selective_scan_fn": "scan",
    "selective_state_update": "scan",
    "mamba_inner_fn": "mamba",
    "scaled_masked_softmax": "softmax",
    "scaled_causal_softmax": "softmax",
    "rotary_embedding": "rope",
    "rotary_embedding_cached": "rope",
    "enable_ring_attention": "ring_attention",
    "rms_norm_ref": "reference",
    "layer_norm_ref": "reference",
    "causal_conv1d_ref": "reference",
    "causal_conv1d_update_ref": "reference",
    "selective_scan_ref": "reference",
    "selective_state_update_ref": "reference",
    "mamba_inner_ref": "reference",
    "scaled_masked_softmax_ref": "attention_reference",
    "scaled_causal_softmax_ref": "attention_reference",
    "rotary_embedding_ref": "attention_reference",
    "rotary_embedding_cached_ref": "attention_reference",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
