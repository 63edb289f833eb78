"""Training with 8-bit floats."""

from .._runtime.loading import require_installed
from ..reference.fp8 import linear_ref as linear_ref
from .conversion import Converted as Converted
from .conversion import convert as convert
from .functions import linear as linear
from .functions import matmul as matmul
from .functions import quantize as quantize
from .layers import LayerNormLinear as LayerNormLinear
from .layers import LayerNormMLP as LayerNormMLP
from .layers import Linear as Linear
from .mode import autocast as autocast
from .quantized import Quantized as Quantized

require_installed("fp8")
