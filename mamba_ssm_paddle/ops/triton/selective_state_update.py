from paddle_kernels.reference import selective_state_update_ref
from paddle_kernels.scan import selective_state_update

__all__ = ["selective_state_update", "selective_state_update_ref"]
