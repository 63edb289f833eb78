"""Joins a language model's head and criterion into `linear_cross_entropy`."""

import dataclasses
import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import CrossEntropyLoss, Layer

from .call import Call
from .stock import is_plain_linear, is_servable, is_stock, is_unobserved, kind_of, owner_of

_MAMBA, _FORMERS = "mamba.MambaForCausalLM", "formers.LlamaForCausalLM"
_NAN_WITHOUT_TOKENS = ("gemma", "mistral", "mixtral", "gpt", "formers")
_SPLITS = (
    "tensor_parallel_degree",
    "tensor_model_parallel_size",
    "sep_parallel_degree",
    "context_parallel_degree",
)
_CPU_CAP = 64  # Paddle's CPU kernel raises a logit to this far below the peak, in the loss alone.


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transpose_y: bool


def obstacle(model: Layer) -> str | None:
    settings = vars(model.config)
    if any(settings.get(name, 1) > 1 for name in _SPLITS) or settings.get("sequence_parallel"):
        return "its vocabulary or sequence is split over ranks"
    if settings.get("num_nextn_predict_layers", 0) > 0:
        return "it predicts several tokens"
    if settings.get("use_fused_linear_cross_entropy"):
        return "use_fused_linear_cross_entropy is set"
    if _head_of(model) is None:
        return "its head has a hook, or is not the library's"
    if _ignored_label(model) is None:
        return "its criterion has a hook, or is not the library's"
    return None


def apply(call: Call) -> None:
    model, labels = call.layer, call.get("labels")
    # Evaluation reads the logits.
    if not isinstance(labels, Tensor) or not (model.training or paddle.is_grad_enabled()):
        return
    head, ignored = _head_of(model), _ignored_label(model)
    if head is None or ignored is None or not is_servable(head.weight):
        return
    if labels.dtype not in (paddle.int32, paddle.int64):
        return
    criterion = partial(_loss, call.kind, head, ignored)
    call.attributes.update(lm_head=_Logits, criterion=criterion)
    if call.kind == _MAMBA:
        call.names["CrossEntropyLoss"] = lambda: criterion
    call.finish = _without_logits


def _head_of(model: Layer) -> _Head | None:
    head, kind = model.lm_head, kind_of(model)
    if kind == _MAMBA and is_stock(head):  # A function, where the weight is tied.
        return _Head(model.backbone.embeddings.weight, None, True)
    if is_plain_linear(head):
        return _Head(head.weight, head.bias, False)
    if not is_unobserved(head) or kind_of(head) != _sibling(kind, "LMHead"):
        return None
    if kind == _FORMERS:
        return _Head(head.weight, head.bias, True)
    is_tied_gemma = kind.startswith("gemma") and head.config.tie_word_embeddings
    return _Head(head.weight, None, vars(head).get("transpose_y", is_tied_gemma))


def _ignored_label(model: Layer) -> int | None:
    """None unless the criterion is the plain cross-entropy that the model came with."""
    if (kind := kind_of(model)) == _MAMBA:
        is_plain = owner_of(model).forward.__globals__["CrossEntropyLoss"] is CrossEntropyLoss
        return -100 if is_plain else None
    criterion = model.criterion
    if not is_unobserved(criterion) or kind_of(criterion) != _sibling(kind, "PretrainingCriterion"):
        return None
    function = criterion.loss_func
    if not is_unobserved(function) or type(function) is not CrossEntropyLoss:
        return None
    if function.weight is not None or function.soft_label or function.label_smoothing:
        return None
    if kind == _FORMERS and (
        (criterion.loss_type, criterion.ignored_index) != ("sft", -100)
        or not is_stock(criterion.loss_foward_fn)  # Its spelling.
    ):
        return None
    return function.ignore_index if function.reduction == "none" and function.use_softmax else None


def _sibling(model_kind: str, suffix: str) -> str:
    if model_kind == _FORMERS:
        return "formers.LMHead" if suffix == "LMHead" else "formers.CriterionLayer"
    return model_kind.replace("ForCausalLM", suffix)


class _Logits:
    """Carries the head's input to the criterion, past the casts and reshapes between them."""

    shape = (-1,)

    def __init__(self, hidden_states: Tensor, **_: Any) -> None:
        self.hidden_states = hidden_states

    def _unchanged(self, _: object) -> "_Logits":
        return self

    astype = cast = reshape = _unchanged


def _check_labels(labels: Tensor, head: _Head, ignored: int) -> None:
    """Not before the forward: after a wait there, the GPU idles between its launches."""
    values, width = labels.numpy(), head.weight.shape[0 if head.transpose_y else 1]
    if len(wrong := values[(values != ignored) & ((values < 0) | (values >= width))]):
        raise ValueError(f"a label must be {ignored} or from 0 to {width - 1}, got {wrong[0]}")


def _loss(kind: str, head: _Head, ignored: int, logits: _Logits, labels: Tensor, **_: Any) -> Any:
    from ..loss.functions import mean_and_token_losses

    _check_labels(labels, head, ignored)
    x = logits.hidden_states
    x = x.flatten(0, -2) if labels.ndim == 1 else x
    cuts: list[float] = []
    observe = partial(_note_cut, cuts) if x.place.is_cpu_place() else None
    loss, losses = mean_and_token_losses(x, *head, labels, ignored, observe)
    if kind == _MAMBA and _mean_counts_ignored_labels():
        count = int(labels.size)
    else:  # Most criteria leave out the tokens whose loss is zero.
        count = len(losses) if kind in (_MAMBA, _FORMERS) else int(np.count_nonzero(losses))
    if not count:
        loss = loss + np.nan if kind.startswith(_NAN_WITHOUT_TOKENS) else loss
    elif count != len(losses):
        loss = loss * (len(losses) / count)
    if (cut := sum(cuts)) > 0:
        loss = loss - cut / count
    return (loss, loss.detach() * count) if kind == _FORMERS else loss


@cache
def _mean_counts_ignored_labels() -> bool:
    """Paddle 3.3's `CrossEntropyLoss` does, and 2.6's does not."""
    logits, labels = paddle.zeros([2, 2], "float32"), paddle.to_tensor([0, -100])
    return float(CrossEntropyLoss()(logits, labels)) < 0.75 * math.log(2)


def _note_cut(cuts: list[float], logits: Tensor, labels: Tensor) -> None:
    """Notes how much less loss Paddle's CPU kernel gives these tokens."""
    margins = logits.max(1) - logits.index_sample(labels.unsqueeze(1)).squeeze(1)
    cuts.append(np.maximum(margins.numpy() - _CPU_CAP, 0).sum(dtype=float))


def _without_logits(outputs: Any) -> Any:
    if isinstance(outputs, tuple):
        return tuple(None if isinstance(output, _Logits) else output for output in outputs)
    return dataclasses.replace(outputs, logits=None)
