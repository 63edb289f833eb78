"""The softmax's and the rotary embedding's references, under their first released path."""

from .reference.rope import rotary_embedding_cached_ref as rotary_embedding_cached_ref
from .reference.rope import rotary_embedding_ref as rotary_embedding_ref
from .reference.softmax import scaled_causal_softmax_ref as scaled_causal_softmax_ref
from .reference.softmax import scaled_masked_softmax_ref as scaled_masked_softmax_ref
