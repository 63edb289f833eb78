"""How a mixer's projected input is divided."""

from typing import NamedTuple

from paddle import Tensor

from .pieces import cut


class Columns(NamedTuple):
    heads: int
    head_size: int
    groups: int
    states: int
    branch: int  # The outputs of the SwiGLU beside the scan, which may be 0.

    @classmethod
    def of(
        cls, op: str, zxbcdt: Tensor, filters: Tensor, D: Tensor, head_size: int | None, groups: int
    ) -> "Columns":
        for name, tensor, axes in (("zxbcdt", zxbcdt, 3), ("conv1d_weight", filters, 2)):
            if tensor.ndim != axes:
                raise ValueError(f"{op}: {name} must have {axes} axes, got shape {tensor.shape}")
        if D.ndim != 2 and (D.ndim != 1 or head_size is None):
            raise ValueError(f"{op}: D must have 2 axes, or 1 with headdim, got shape {D.shape}")
        heads, size = D.shape[0], D.shape[1] if D.ndim == 2 else head_size or 0
        if groups < 1 or heads % groups:
            raise ValueError(f"{op}: ngroups must divide the {heads} heads, got {groups}")
        states, uneven = divmod(filters.shape[0] - heads * size, 2 * groups)
        branch, odd = divmod(zxbcdt.shape[-1] - heads * size - filters.shape[0] - heads, 2)
        if min(states, branch) < 0 or uneven or odd:
            raise ValueError(
                f"{op}: zxbcdt and conv1d_weight must fit {heads} heads of {size} in {groups} "
                f"groups, got shapes {zxbcdt.shape} and {filters.shape}"
            )
        return cls(heads, size, groups, states, branch)

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def convolved(self) -> int:
        return self.inner + 2 * self.groups * self.states

    @property
    def total(self) -> int:
        return 2 * self.branch + self.inner + self.convolved + self.heads

    def split(self, zxbcdt: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """Views of the branch's two halves, z, xBC and dt."""
        z, xBC, dt = cut(zxbcdt, [2 * self.branch + self.inner], [self.convolved], [self.heads])
        branch, z = cut(z, [2 * self.branch], [self.inner]) if self.branch else (None, z)
        return branch, z, xBC, dt

    def split_convolved(self, xBC: Tensor) -> list[Tensor]:
        return cut(xBC, [self.heads, self.head_size], *[[self.groups, self.states]] * 2)

    def by_head(self, tensor: Tensor) -> Tensor:
        return cut(tensor, [self.heads, self.head_size])[0]
