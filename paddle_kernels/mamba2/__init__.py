"""Mamba-2, with mamba-ssm's arguments and parameter names."""

from .._runtime.loading import require_installed
from .functions import mamba_chunk_scan_combined as mamba_chunk_scan_combined
from .functions import mamba_split_conv1d_scan_combined as mamba_split_conv1d_scan_combined
from .layer import Mamba2 as Mamba2

require_installed("mamba2")
