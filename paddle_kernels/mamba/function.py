"""The mixer's public function, which settles the dtypes."""

from paddle import Tensor

from .._runtime.amp import WithoutAmp, amp_dtype, as_dtype, matmul_dtype
from .._runtime.arguments import public, require_dense
from .inputs import Inputs, Options, check_inputs
from .mixer import Mixer

_mixer = Mixer()


@public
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
    require_dense("mamba_inner_fn", locals())
    out_dtype = amp_dtype() or xz.dtype
    dtype = matmul_dtype(xz, out_dtype)
    options = Options(delta_softplus, is_paddle_linear, b_c_dt_rms_eps)
    with WithoutAmp():
        inputs = Inputs(
            xz=as_dtype(xz, dtype),
            conv_weight=conv1d_weight.flatten(1) if conv1d_weight.ndim > 2 else conv1d_weight,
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
        check_inputs(inputs, out_proj_bias, is_paddle_linear)
        (out,) = _mixer(*inputs, options)
        if out_proj_bias is not None:
            out = out + as_dtype(out_proj_bias, dtype)
        return as_dtype(out, out_dtype)
