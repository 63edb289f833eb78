"""Mamba-2's mixer."""

import math
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn.initializer import Assign, Constant, Uniform

import paddle_kernels

from .._runtime.amp import WithoutAmp, as_dtype
from .._runtime.autograd import needs_gradient
from .._runtime.translation import untranslated
from .columns import Columns
from .functions import mamba_chunk_scan_combined
from .pieces import join

States = tuple[Tensor, Tensor]  # The convolution's and the scan's.


class Mamba2(nn.Layer):
    """Its two projections' weights are (inputs, outputs), as in any `paddle.nn.Linear`."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: int = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
    ) -> None:
        super().__init__()
        inner = expand * d_model
        scanned = inner if d_ssm is None else d_ssm
        if min(headdim, ngroups, scanned) < 1 or scanned % (headdim * ngroups) or scanned > inner:
            raise ValueError(
                f"Mamba2: the scan's {scanned} channels must be at most expand * d_model, and a "
                f"multiple of headdim * ngroups, got {inner} and {headdim} * {ngroups}"
            )
        heads = scanned // headdim
        self.columns = Columns(heads, headdim, ngroups, d_state, inner - scanned)
        self.dt_limit, self.chunk_size = tuple(dt_limit), chunk_size
        self.in_proj = nn.Linear(d_model, self.columns.total, bias_attr=None if bias else False)
        channels, bound = self.columns.convolved, conv_init or d_conv**-0.5
        filters = {"weight_attr": Uniform(-bound, bound), "bias_attr": None if conv_bias else False}
        self.conv1d = nn.Conv1D(channels, channels, d_conv, groups=channels, **filters)

        def uniform(low: float, high: float) -> Tensor:
            return paddle.uniform([heads], "float32", low, high)

        delta = uniform(math.log(dt_min), math.log(dt_max)).exp().clip(min=dt_init_floor)
        self.dt_bias = self._holding(delta + (-(-delta).expm1()).log())  # Softplus's inverse.
        self.A_log = self._holding(uniform(*A_init_range).log())
        shape = [heads * headdim if D_has_hdim else heads]
        self.D = self.create_parameter(shape, dtype="float32", default_initializer=Constant(1))
        options = {"norm_before_gate": norm_before_gate, "group_size": scanned // ngroups}
        self.norm = paddle_kernels.RMSNorm(scanned, 1e-5, **options) if rmsnorm else None
        self.out_proj = nn.Linear(inner, d_model, bias_attr=None if bias else False)

    def _holding(self, values: Tensor) -> Tensor:
        initializer = Assign(values.numpy())
        return self.create_parameter(values.shape, dtype="float32", default_initializer=initializer)

    def allocate_inference_cache(self, batch_size: int) -> States:
        """Empty states for `forward`, on this layer's device."""
        columns, weight = self.columns, self.conv1d.weight
        recent = paddle.zeros([batch_size, columns.convolved, weight.shape[-1] - 1], weight.dtype)
        state = paddle.zeros(
            [batch_size, columns.heads, columns.head_size, columns.states], "float32"
        )
        return recent._copy_to(weight.place, True), state._copy_to(weight.place, True)

    def forward(
        self, u: Tensor, seq_idx: Tensor | None = None, states: States | None = None
    ) -> Tensor:
        """u is (batch, length, d_model). It goes on from `states`, and updates them in place."""
        if seq_idx is not None and states is not None:
            raise ValueError("Mamba2: seq_idx and states must not both be given")
        return self.out_proj(self._mixed(self.in_proj(u), seq_idx, states))

    @untranslated
    def _mixed(self, zxbcdt: Tensor, seq_idx: Tensor | None, states: States | None) -> Tensor:
        with WithoutAmp():
            branch, z, xBC, dt = self.columns.split(zxbcdt)
            gate = self.columns.by_head(z) if self.norm is None else None
            if states and zxbcdt.shape[1] == 1 and not needs_gradient([zxbcdt, *self.parameters()]):
                y = self._decoded(xBC, dt, gate, states).flatten(1)[:, None]
            else:
                y = join(self._scanned(xBC, dt, gate, seq_idx, states))
            if self.norm is not None:
                y = as_dtype(self.norm(y, gate=z), y.dtype)
            if branch is not None:
                y = join(paddle_kernels.swiglu(branch), y)
        return y

    def _rates(self) -> Tensor:
        return -as_dtype(self.A_log, paddle.float32).exp()

    def _scanned(
        self,
        xBC: Tensor,
        dt: Tensor,
        gate: Tensor | None,
        seq_idx: Tensor | None,
        states: States | None,
    ) -> Tensor:
        # Copies, since a backward needs the old values. A filter of width 1 has no state.
        recent, initial = (
            (s.clone() if s.size else None for s in states) if states else (None, None)
        )
        given = xBC.transpose([0, 2, 1]), self.conv1d.weight.flatten(1), self.conv1d.bias, seq_idx
        convolved: Any = paddle_kernels.causal_conv1d_fn(*given, recent, bool(states), None, "silu")
        convolved, latest = convolved if states else (convolved, None)
        x, B, C = self.columns.split_convolved(convolved.transpose([0, 2, 1]))
        heads = self.columns.heads
        D = self.D if self.D.shape[0] == heads else self.D.reshape([heads, -1])
        y, last = mamba_chunk_scan_combined(
            *(x, dt, self._rates(), B, C, self.chunk_size, D, gate, self.dt_bias, initial, seq_idx),
            dt_softplus=True,
            dt_limit=(self.dt_limit[0], self.dt_limit[1]),
            return_final_states=True,
        )
        updates: Any = zip(states or (), (latest, last), strict=False)
        for state, values in updates:
            if state.size:
                state.copy_(as_dtype(values.detach(), state.dtype).contiguous(), False)
        return y

    def _decoded(self, xBC: Tensor, dt: Tensor, gate: Tensor | None, states: States) -> Tensor:
        filters = self.conv1d.weight.flatten(1), self.conv1d.bias
        convolved = paddle_kernels.causal_conv1d_update(xBC[:, 0], states[0], *filters, "silu")
        x, B, C = (t[:, 0] for t in self.columns.split_convolved(convolved[:, None]))
        heads, size, _, count, _ = self.columns
        dt, bias, is_free = dt[:, 0], self.dt_bias, self.dt_limit == (0, math.inf)
        if not is_free:  # The update has no limits.
            sums = as_dtype(dt, paddle.float32) + as_dtype(bias, paddle.float32)
            dt, bias = nn.functional.softplus(sums).clip(*self.dt_limit), None
        D = _repeated(self.D, size) if self.D.shape[0] == heads else self.D.reshape([heads, size])
        return paddle_kernels.selective_state_update(
            *(states[1], x, _repeated(dt, size), _repeated(self._rates(), size, count), B, C, D),
            z=None if gate is None else gate[:, 0],
            dt_bias=None if bias is None else _repeated(bias, size),
            dt_softplus=is_free,
        )


def _repeated(tensor: Tensor, *sizes: int) -> Tensor:
    """A view with these further axes."""
    dense = tensor.contiguous()
    return dense.as_strided(
        [*dense.shape, *sizes], [*dense.strides, *[0] * len(sizes)], dense.offset
    )
