"""A Mamba mixer after its input projection, as one differentiable function.

The backward keeps only xz, the small x_proj output and the scan's checkpoints; it computes the
convolution, delta and the scan's output again. Large tensors stay in the layout that xz came in.
"""

from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext

from ._autograd import as_dtype, needs_gradient, restore, save, select_gradients
from ._extensions import on_first_use
from ._layout import SWAP_LAST, is_channel_last
from ._mamba_graph import mixer_in_graph
from ._mamba_inputs import Inputs, Options, check_shapes
from ._projection import Projection, add
from ._selection import Selection

_HALVES = (paddle.float16, paddle.bfloat16)
_conv = on_first_use("causal_conv1d_cuda_pd")
_scan = on_first_use("selective_scan_cuda_pd._native")


class _Mixer:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.options = inputs, options
        self.channels = inputs.A.shape[0]
        self.x, self.z = self._halves(inputs.xz)
        self.x_proj, self.delta_proj, self.out_proj = (
            Projection(weight, options.inputs_first)
            for weight in (inputs.x_weight, inputs.delta_weight, inputs.out_weight)
        )
        self.select_delta = Selection(None, inputs.delta_rms, options.epsilon)
        pairs = inputs.A.is_complex()
        self.select_B = Selection(inputs.B_bias, inputs.B_rms, options.epsilon, pairs)
        self.select_C = Selection(inputs.C_bias, inputs.C_rms, options.epsilon, pairs)
        self.width = inputs.A.shape[1] * (2 if pairs else 1)
        self.u = _conv.causal_conv1d_fwd(
            self.x, inputs.conv_weight, inputs.conv_bias, inputs.seq_idx, None, None, True
        )

    def forward(self, for_backward: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the output, and what the backward needs."""
        projected = self.x_proj.apply(self.u)
        y, _, checkpoints = _scan.scan_forward(*self._scan_inputs(projected), False, for_backward)
        return self.out_proj.apply(y).transpose(SWAP_LAST), projected, checkpoints

    def backward(self, dout: Tensor, projected: Tensor, checkpoints: Tensor | None) -> Inputs:
        inputs, channel_last = self.inputs, is_channel_last(self.u)
        dout = dout.transpose(SWAP_LAST)
        dxz = _empty_in_layout(inputs.xz, channel_last)
        dx, dz = self._halves(dxz)
        dy = self.out_proj.input_gradient(dout, channel_last)
        du, ddelta, dA, dB, dC, dD, _, ddelta_bias, _, y = _scan.scan_backward(
            *self._scan_inputs(projected), checkpoints, dy, None, dz, True
        )
        dout_weight = self.out_proj.weight_gradient(y, dout)
        del y, dy

        ddelta, _, ddelta_rms = self.select_delta.backward(ddelta)
        rank = self.delta_proj.inputs
        ddelta_weight = self.delta_proj.weight_gradient(projected[:, :rank], ddelta)
        pieces = [self.delta_proj.input_gradient(ddelta)]
        del ddelta
        dB_bias = dB_rms = dC_bias = dC_rms = None
        if inputs.B is None:
            piece, dB_bias, dB_rms = self.select_B.backward(dB)
            pieces.append(piece)
        used = sum(piece.shape[1] for piece in pieces) + (self.width if inputs.C is None else 0)
        if used < projected.shape[1]:
            pieces.append(paddle.zeros_like(projected[:, used:]))
        if inputs.C is None:
            piece, dC_bias, dC_rms = self.select_C.backward(dC)
            pieces.append(piece)
        dprojected = paddle.concat([p.transpose(SWAP_LAST) for p in pieces], 2).transpose(SWAP_LAST)

        dx_weight = self.x_proj.weight_gradient(self.u, dprojected)
        du = add(du, self.x_proj.input_gradient(dprojected, channel_last))
        filters = (inputs.conv_weight, inputs.conv_bias)
        _, dconv_weight, dconv_bias, _ = _conv.causal_conv1d_bwd(
            self.x, *filters, du, inputs.seq_idx, None, None, dx, False, True
        )
        if not dx._is_shared_buffer_with(dxz):  # With FLAGS_use_stride_kernel off, slices copy.
            dxz = paddle.concat([dx, dz], 1)
        return Inputs(
            *(dxz, dconv_weight, dconv_bias, dx_weight, ddelta_weight, dout_weight, dA, dB, dC),
            *(dD, ddelta_bias, dB_bias, dC_bias, dB_rms, dC_rms, ddelta_rms, None),
        )

    def _halves(self, xz: Tensor) -> tuple[Tensor, Tensor]:
        return xz[:, : self.channels], xz[:, self.channels :]

    def _scan_inputs(self, projected: Tensor) -> tuple[Tensor | bool | None, ...]:
        inputs, rank = self.inputs, self.delta_proj.inputs
        delta = self.select_delta.forward(self.delta_proj.apply(projected[:, :rank]))
        B, C = inputs.B, inputs.C
        if B is None:
            B = self.select_B.forward(projected[:, rank : rank + self.width])
        if C is None:
            C = self.select_C.forward(projected[:, -self.width :])
        tensors = (self.u, delta, inputs.A, B, C, inputs.D, self.z, inputs.delta_bias)
        return (*tensors, None, inputs.seq_idx, self.options.delta_softplus, False)


def _empty_in_layout(model: Tensor, channel_last: bool) -> Tensor:
    order = SWAP_LAST if channel_last else [0, 1, 2]
    shape = [model.shape[axis] for axis in order]
    return paddle._C_ops.empty(shape, model.dtype, model.place).transpose(order)


def _amp_dtype() -> paddle.dtype | None:
    tracer = paddle.base.framework._dygraph_tracer()
    if tracer is None or tracer._amp_level == paddle.base.core.AmpLevel.O0:
        return None
    return getattr(paddle, tracer._amp_dtype)


def _is_on_gpu(tensor: Tensor) -> bool:
    if paddle.in_dynamic_mode():
        return bool(tensor.place.is_gpu_place())
    return bool(paddle.get_device().startswith("gpu"))


def _without_amp() -> AbstractContextManager[None]:
    return nullcontext() if _amp_dtype() is None else paddle.amp.auto_cast(enable=False)


class _MambaInner(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, options: Options, *inputs: Tensor) -> Tensor:
        ctx.options = options
        out, projected, checkpoints = _Mixer(Inputs(*inputs), options).forward(for_backward=True)
        save(ctx, inputs, projected, checkpoints)
        return out

    @staticmethod
    def backward(ctx: PyLayerContext, dout: Tensor) -> tuple[Tensor, ...]:
        *inputs, projected, checkpoints = restore(ctx)
        with _without_amp():
            gradients = _Mixer(Inputs(*inputs), ctx.options).backward(dout, projected, checkpoints)
        return select_gradients(ctx, gradients)


@paddle.jit.not_to_static
def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    is_paddle_linear: bool = False,
    *,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Convolution with SiLU, x_proj, delta_proj, gated scan and out_proj; (batch, length, E).

    xz is (batch, 2 * channels, length). B or C as None means projected from the convolution's
    output. The weights are (outputs, inputs), or as in paddle.nn.Linear if `is_paddle_linear`.
    """
    out_dtype = _amp_dtype() or xz.dtype
    # Paddle's CPU matmul has no half precision.
    dtype = out_dtype if _is_on_gpu(xz) or out_dtype not in _HALVES else paddle.float32
    options = Options(delta_softplus, is_paddle_linear, b_c_dt_rms_eps)
    with _without_amp():
        inputs = Inputs(
            xz=as_dtype(xz, dtype),
            conv_weight=conv1d_weight.flatten(1),
            conv_bias=conv1d_bias,
            x_weight=as_dtype(x_proj_weight, dtype),
            delta_weight=as_dtype(delta_proj_weight, dtype),
            out_weight=as_dtype(out_proj_weight, dtype),
            A=A,
            B=B,
            C=C,
            D=D,
            delta_bias=delta_bias,
            # A bias or norm applies only to a B or C that is projected.
            B_bias=as_dtype(B_proj_bias, dtype) if B is None else None,
            C_bias=as_dtype(C_proj_bias, dtype) if C is None else None,
            B_rms=as_dtype(b_rms_weight, dtype) if B is None else None,
            C_rms=as_dtype(c_rms_weight, dtype) if C is None else None,
            delta_rms=as_dtype(dt_rms_weight, dtype),
            seq_idx=seq_idx,
        )
        check_shapes(inputs, is_paddle_linear)
        if not paddle.in_dynamic_mode():
            out = mixer_in_graph(inputs, options)
        elif needs_gradient(inputs):
            out = _MambaInner.apply(options, *inputs)
        else:
            with paddle.no_grad():
                out = _Mixer(inputs, options).forward(for_backward=False)[0]
        if out_proj_bias is not None:
            out = out + as_dtype(out_proj_bias, dtype)
        return as_dtype(out, out_dtype)
