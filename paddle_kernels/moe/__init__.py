"""Mixtures of experts."""

from .functions import grouped_matmul as grouped_matmul
from .functions import moe_mlp as moe_mlp
from .functions import moe_route as moe_route
