"""Cross-entropy, alone or with the head's matrix product."""

from .functions import cross_entropy as cross_entropy
from .functions import linear_cross_entropy as linear_cross_entropy
