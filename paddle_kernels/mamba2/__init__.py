"""Mamba-2, with mamba-ssm's arguments and parameter names."""

from .._runtime.loading import native
from .functions import mamba_chunk_scan_combined as mamba_chunk_scan_combined
from .functions import mamba_split_conv1d_scan_combined as mamba_split_conv1d_scan_combined
from .layer import Mamba2 as Mamba2

native("mamba2")  # Cutting a projection needs its autograd node before any kernel has run.
