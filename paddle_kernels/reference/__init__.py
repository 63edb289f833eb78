"""Each operator in plain Paddle: slow, differentiable, and independent of the kernels.

They compute in float64 if their first tensor is float64, and otherwise in float32. Each family has
a module; the names below were released from this one.
"""

from .conv import causal_conv1d_ref as causal_conv1d_ref
from .conv import causal_conv1d_update_ref as causal_conv1d_update_ref
from .mamba import mamba_inner_ref as mamba_inner_ref
from .norm import layer_norm_ref as layer_norm_ref
from .norm import rms_norm_ref as rms_norm_ref
from .scan import selective_scan_ref as selective_scan_ref
from .scan import selective_state_update_ref as selective_state_update_ref
