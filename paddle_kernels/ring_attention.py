"""Gives PaddleNLP's ring attention our backward."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

from ._runtime.loading import require

_NAME = "paddlenlp_ops"


def enable_ring_attention() -> None:
    """Makes `paddlenlp_ops.flash_attn_bwd`, which ring attention imports in its backward, ours.

    An installed paddlenlp_ops keeps its other operators. Without one, PaddleNLP still reports it
    as not available.
    """
    backward = require("paddle_bwd_ops").flash_attn_bwd
    if _NAME not in sys.modules and find_spec(_NAME) is None:
        sys.modules[_NAME] = module_from_spec(ModuleSpec(_NAME, None))
    vars(import_module(_NAME))["flash_attn_bwd"] = backward
    # PaddleNLP 3.0.0b1 imports it sooner, with this module.
    if ring := sys.modules.get("paddlenlp.transformers.ring_flash_attention"):
        vars(ring)["flash_attn_bwd"] = backward
