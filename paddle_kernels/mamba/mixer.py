"""The Mamba mixer's two passes in eager mode.

The backward keeps only xz, the small x_proj output and the scan's checkpoints; it computes the
convolution, delta and the scan's output again. Large tensors stay in the layout that xz came in.
"""

from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from .._runtime.autograd import Tensors
from .._runtime.loading import native
from .._runtime.operator import Forward, Operator
from .adjustment import Adjustment
from .graph import mixer_in_graph
from .inputs import Inputs, Options
from .layout import SWAP_LAST, empty_in_layout, is_channel_last
from .projection import Projection, add


class _Passes:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.options = inputs, options
        self.channels = inputs.A.shape[0]
        self.x, self.z = self._halves(inputs.xz)
        self.x_proj, self.delta_proj, self.out_proj = (
            Projection(weight, options.inputs_first)
            for weight in (inputs.x_weight, inputs.delta_weight, inputs.out_weight)
        )
        self.adjust_delta = Adjustment(None, inputs.delta_rms, options.epsilon)
        pairs = inputs.A.is_complex()
        self.adjust_B = Adjustment(inputs.B_bias, inputs.B_rms, options.epsilon, pairs)
        self.adjust_C = Adjustment(inputs.C_bias, inputs.C_rms, options.epsilon, pairs)
        self.width = inputs.A.shape[1] * (2 if pairs else 1)
        self.conv, self.scan = native("causal_conv1d_cuda_pd"), native("selective_scan_cuda_pd")
        self.conv_inputs = {
            "x": self.x,
            "weight": inputs.conv_weight,
            "bias": inputs.conv_bias,
            "seq_idx": inputs.seq_idx,
            "initial_states": None,
            "silu": True,
        }
        self.u = self.conv.causal_conv1d_fwd(**self.conv_inputs, final_states_out=None)

    def forward(self, for_backward: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the output, and what the backward needs."""
        projected = self.x_proj.apply(self.u)
        y, _, checkpoints = self.scan.selective_scan.forward(
            **self._scan_inputs(projected),
            initial_state=None,
            reverse=False,
            has_last_state=False,
            has_checkpoints=for_backward,
        )
        return self.out_proj.apply(y).transpose(SWAP_LAST), projected, checkpoints

    def backward(self, dout: Tensor, projected: Tensor, checkpoints: Tensor | None) -> Inputs:
        inputs, channel_last = self.inputs, is_channel_last(self.u)
        dout = dout.transpose(SWAP_LAST)
        dxz = empty_in_layout(inputs.xz, channel_last)
        dx, dz = self._halves(dxz)
        dy = self.out_proj.input_gradient(dout, channel_last)
        du, ddelta, dA, dB, dC, dD, ddelta_bias, y = self.scan.mixer_backward(
            **self._scan_inputs(projected), checkpoints=checkpoints, dout=dy, dz=dz
        )
        dout_weight = self.out_proj.weight_gradient(y, dout)
        del y, dy

        ddelta, _, ddelta_rms = self.adjust_delta.backward(ddelta)
        rank = self.delta_proj.inputs
        ddelta_weight = self.delta_proj.weight_gradient(projected[:, :rank], ddelta)
        pieces = [self.delta_proj.input_gradient(ddelta)]
        del ddelta
        dB_bias = dB_rms = dC_bias = dC_rms = None
        if inputs.B is None:
            piece, dB_bias, dB_rms = self.adjust_B.backward(dB)
            pieces.append(piece)
        used = sum(piece.shape[1] for piece in pieces) + (self.width if inputs.C is None else 0)
        if used < projected.shape[1]:
            pieces.append(paddle.zeros_like(projected[:, used:]))
        if inputs.C is None:
            piece, dC_bias, dC_rms = self.adjust_C.backward(dC)
            pieces.append(piece)
        dprojected = paddle.concat([p.transpose(SWAP_LAST) for p in pieces], 2).transpose(SWAP_LAST)

        dx_weight = self.x_proj.weight_gradient(self.u, dprojected)
        du = add(du, self.x_proj.input_gradient(dprojected, channel_last))
        _, dconv_weight, dconv_bias, _ = self.conv.causal_conv1d_bwd(
            **self.conv_inputs, dout=du, dfinal_states=None, dx=dx, return_dinitial_states=False
        )
        if not dx._is_shared_buffer_with(dxz):  # With FLAGS_use_stride_kernel off, slices copy.
            dxz = paddle.concat([dx, dz], 1)
        return Inputs(
            *(dxz, dconv_weight, dconv_bias, dx_weight, ddelta_weight, dout_weight, dA, dB, dC),
            *(dD, ddelta_bias, dB_bias, dC_bias, dB_rms, dC_rms, ddelta_rms, None),
        )

    def _halves(self, xz: Tensor) -> tuple[Tensor, Tensor]:
        return xz[:, : self.channels], xz[:, self.channels :]

    def _scan_inputs(self, projected: Tensor) -> dict[str, object]:
        inputs, rank = self.inputs, self.delta_proj.inputs
        delta = self.adjust_delta.forward(self.delta_proj.apply(projected[:, :rank]))
        B, C = inputs.B, inputs.C
        if B is None:
            B = self.adjust_B.forward(projected[:, rank : rank + self.width])
        if C is None:
            C = self.adjust_C.forward(projected[:, -self.width :])
        return {
            "u": self.u,
            "delta": delta,
            "A": inputs.A,
            "B": B,
            "C": C,
            "D": inputs.D,
            "z": self.z,
            "delta_bias": inputs.delta_bias,
            "seq_idx": inputs.seq_idx,
            "delta_softplus": self.options.delta_softplus,
        }


class Mixer(Operator):
    """Takes the fields of `Inputs`, then the `Options`."""

    input_count = len(Inputs._fields)

    def forward(self, *arguments: Any) -> Tensors:
        return _Passes(Inputs(*arguments[:-1]), arguments[-1]).forward(for_backward=False)[:1]

    def forward_for_backward(self, *arguments: Any) -> Forward:
        *inputs, options = arguments
        out, *kept = _Passes(Inputs(*inputs), options).forward(for_backward=True)
        return Forward([out], [*inputs, *kept], partial(self._backward, options), [False])

    @staticmethod
    def _backward(options: Options, saved: Tensors, gradients: Tensors) -> Tensors:
        *inputs, projected, checkpoints = saved
        return _Passes(Inputs(*inputs), options).backward(gradients[0], projected, checkpoints)

    def in_graph(self, *arguments: Any) -> Tensors:
        return [mixer_in_graph(Inputs(*arguments[:-1]), arguments[-1])]
