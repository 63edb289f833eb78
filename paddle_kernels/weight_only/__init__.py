"""Matrix products with weights of 4 or 8 bits."""

from .functions import quantize_weight as quantize_weight
from .functions import weight_only_linear as weight_only_linear
from .layer import QuantizedLinear as QuantizedLinear
from .models import load_quantized as load_quantized
from .models import quantize as quantize
from .weight import QuantizedWeight as QuantizedWeight
