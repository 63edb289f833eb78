"""A Mamba mixer after its input projection, as one differentiable function."""

from .function import mamba_inner_fn as mamba_inner_fn
