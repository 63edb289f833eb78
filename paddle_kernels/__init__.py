"""Fast norm, convolution, scan, attention and loss operators for Paddle, on GPU and CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._runtime.loading import load as load
    from ._runtime.loading import register_operators as register_operators
    from .attention import flash_attention as flash_attention
    from .attention import flash_attention_varlen as flash_attention_varlen
    from .conv import causal_conv1d_fn as causal_conv1d_fn
    from .conv import causal_conv1d_update as causal_conv1d_update
    from .gated import geglu as geglu
    from .gated import swiglu as swiglu
    from .layers import LayerNorm as LayerNorm
    from .layers import RMSNorm as RMSNorm
    from .loss import cross_entropy as cross_entropy
    from .loss import linear_cross_entropy as linear_cross_entropy
    from .mamba import mamba_inner_fn as mamba_inner_fn
    from .mamba2 import Mamba2 as Mamba2
    from .mamba2 import mamba_chunk_scan_combined as mamba_chunk_scan_combined
    from .mamba2 import mamba_split_conv1d_scan_combined as mamba_split_conv1d_scan_combined
    from .moe import grouped_matmul as grouped_matmul
    from .moe import moe_mlp as moe_mlp
    from .moe import moe_route as moe_route
    from .norm import layer_norm as layer_norm
    from .norm import rms_norm as rms_norm
    from .norm import rmsnorm_fn as rmsnorm_fn
    from .patching import Patched as Patched
    from .patching import Rule as Rule
    from .patching import patch as patch
    from .patching import unpatch as unpatch
    from .reference import causal_conv1d_ref as causal_conv1d_ref
    from .reference import causal_conv1d_update_ref as causal_conv1d_update_ref
    from .reference import layer_norm_ref as layer_norm_ref
    from .reference import mamba_inner_ref as mamba_inner_ref
    from .reference import rms_norm_ref as rms_norm_ref
    from .reference import selective_scan_ref as selective_scan_ref
    from .reference import selective_state_update_ref as selective_state_update_ref
    from .reference.flash_attention import flash_attention_ref as flash_attention_ref
    from .reference.flash_attention import flash_attention_varlen_ref as flash_attention_varlen_ref
    from .reference.gated import geglu_ref as geglu_ref
    from .reference.gated import swiglu_ref as swiglu_ref
    from .reference.loss import cross_entropy_ref as cross_entropy_ref
    from .reference.loss import linear_cross_entropy_ref as linear_cross_entropy_ref
    from .reference.mamba2 import mamba_chunk_scan_combined_ref as mamba_chunk_scan_combined_ref
    from .reference.mamba2 import (
        mamba_split_conv1d_scan_combined_ref as mamba_split_conv1d_scan_combined_ref,
    )
    from .reference.moe import grouped_matmul_ref as grouped_matmul_ref
    from .reference.moe import moe_mlp_ref as moe_mlp_ref
    from .reference.moe import moe_route_ref as moe_route_ref
    from .reference.rope import rotary_embedding_cached_ref as rotary_embedding_cached_ref
    from .reference.rope import rotary_embedding_ref as rotary_embedding_ref
    from .reference.softmax import scaled_causal_softmax_ref as scaled_causal_softmax_ref
    from .reference.softmax import scaled_masked_softmax_ref as scaled_masked_softmax_ref
    from .reference.weight_only import weight_only_linear_ref as weight_only_linear_ref
    from .ring_attention import enable_ring_attention as enable_ring_attention
    from .rope import rotary_embedding as rotary_embedding
    from .rope import rotary_embedding_cached as rotary_embedding_cached
    from .scan import selective_scan_fn as selective_scan_fn
    from .scan import selective_state_update as selective_state_update
    from .softmax import scaled_causal_softmax as scaled_causal_softmax
    from .softmax import scaled_masked_softmax as scaled_masked_softmax
    from .weight_only import QuantizedLinear as QuantizedLinear
    from .weight_only import QuantizedWeight as QuantizedWeight
    from .weight_only import load_quantized as load_quantized
    from .weight_only import quantize as quantize
    from .weight_only import quantize_weight as quantize_weight
    from .weight_only import weight_only_linear as weight_only_linear

__version__ = "0.1.0"

# Each name is loaded on first use, so the builder runs before any extension exists and an
# install of some extensions works without the rest.
_MODULES = {
    "rms_norm": "norm",
    "layer_norm": "norm",
    "rmsnorm_fn": "norm",
    "RMSNorm": "layers",
    "LayerNorm": "layers",
    "causal_conv1d_fn": "conv",
    "causal_conv1d_update": "conv",
    "selective_scan_fn": "scan",
    "selective_state_update": "scan",
    "mamba_inner_fn": "mamba",
    "mamba_chunk_scan_combined": "mamba2",
    "mamba_split_conv1d_scan_combined": "mamba2",
    "Mamba2": "mamba2",
    "flash_attention": "attention",
    "flash_attention_varlen": "attention",
    "scaled_masked_softmax": "softmax",
    "scaled_causal_softmax": "softmax",
    "rotary_embedding": "rope",
    "rotary_embedding_cached": "rope",
    "cross_entropy": "loss",
    "linear_cross_entropy": "loss",
    "swiglu": "gated",
    "geglu": "gated",
    "QuantizedLinear": "weight_only",
    "QuantizedWeight": "weight_only",
    "load_quantized": "weight_only",
    "quantize": "weight_only",
    "quantize_weight": "weight_only",
    "weight_only_linear": "weight_only",
    "grouped_matmul": "moe",
    "moe_mlp": "moe",
    "moe_route": "moe",
    "enable_ring_attention": "ring_attention",
    "patch": "patching",
    "unpatch": "patching",
    "Patched": "patching",
    "Rule": "patching",
    "load": "_runtime.loading",
    "register_operators": "_runtime.loading",
    "rms_norm_ref": "reference",
    "layer_norm_ref": "reference",
    "causal_conv1d_ref": "reference",
    "causal_conv1d_update_ref": "reference",
    "selective_scan_ref": "reference",
    "selective_state_update_ref": "reference",
    "mamba_inner_ref": "reference",
    "mamba_chunk_scan_combined_ref": "reference.mamba2",
    "mamba_split_conv1d_scan_combined_ref": "reference.mamba2",
    "flash_attention_ref": "reference.flash_attention",
    "flash_attention_varlen_ref": "reference.flash_attention",
    "scaled_masked_softmax_ref": "reference.softmax",
    "scaled_causal_softmax_ref": "reference.softmax",
    "rotary_embedding_ref": "reference.rope",
    "rotary_embedding_cached_ref": "reference.rope",
    "cross_entropy_ref": "reference.loss",
    "linear_cross_entropy_ref": "reference.loss",
    "swiglu_ref": "reference.gated",
    "geglu_ref": "reference.gated",
    "weight_only_linear_ref": "reference.weight_only",
    "grouped_matmul_ref": "reference.moe",
    "moe_mlp_ref": "reference.moe",
    "moe_route_ref": "reference.moe",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "fp8":
        return import_module(".fp8", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
