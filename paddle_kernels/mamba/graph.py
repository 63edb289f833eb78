"""The Mamba mixer for static graphs, which differentiate its parts by themselves."""

import paddle
from paddle import Tensor

from ..conv import causal_conv1d_fn
from ..scan import selective_scan_fn
from .adjustment import Adjustment
from .inputs import Inputs, Options
from .layout import SWAP_LAST


def mixer_in_graph(inputs: Inputs, options: Options) -> Tensor:
    def project(x: Tensor, weight: Tensor) -> Tensor:
        return paddle.matmul(x, weight, True, not options.inputs_first).transpose(SWAP_LAST)

    (channels, states), pairs = inputs.A.shape, paddle.is_complex(inputs.A)
    rank = inputs.delta_weight.shape[0 if options.inputs_first else 1]
    width = states * (2 if pairs else 1)
    x, z = inputs.xz[:, :channels], inputs.xz[:, channels:]
    u = causal_conv1d_fn(x, inputs.conv_weight, inputs.conv_bias, inputs.seq_idx, activation="silu")
    projected = project(u, inputs.x_weight)
    delta = project(projected[:, :rank], inputs.delta_weight)
    delta = Adjustment(None, inputs.delta_rms, options.epsilon).forward(delta)
    B, C = inputs.B, inputs.C
    if B is None:
        adjustment = Adjustment(inputs.B_bias, inputs.B_rms, options.epsilon, pairs)
        B = adjustment.forward(projected[:, rank : rank + width])
    if C is None:
        adjustment = Adjustment(inputs.C_bias, inputs.C_rms, options.epsilon, pairs)
        C = adjustment.forward(projected[:, -width:])
    tensors = (u, delta, inputs.A, B, C, inputs.D, z, inputs.delta_bias)
    y = selective_scan_fn(*tensors, options.delta_softplus, seq_idx=inputs.seq_idx)
    return paddle.matmul(y, inputs.out_weight, True, not options.inputs_first)
