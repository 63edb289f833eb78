"""The attention backward against FlashAttention-2, cuDNN and FlexAttention, through PyTorch."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from . import shapes
from .attention_problem import Problem
from .entry_points import Kernels
from .report import Row
from .timing import measure


def _row(
    kernels: Kernels, problem: Problem, label: str, peers: Sequence[str], **options: object
) -> Row:
    ours, gradients = problem.ours(kernels, **options)
    calls = {}
    for name in peers:
        calls[name], theirs = problem.sdpa(name)
        if name == "fa2":
            errors = zip(problem.errors(gradients), problem.errors(theirs), strict=True)
            ratio = max(own / other for own, other in errors)
            print(f"  error against float64: at most {ratio:.3f}x fa2's")
            if not ratio <= 2:
                raise SystemExit("error: attention is less than half as accurate as fa2")
    return measure(("attention", "bwd", problem.shape, label), ours, None, calls, problem.q.dtype)


def _listed(kernels: Kernels, peers: Sequence[str], **options: object) -> Iterator[Row]:
    for shape, causal in shapes.ATTENTION:
        yield _row(
            kernels, Problem(shape, causal), "causal" if causal else "full", peers, **options
        )


def rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    return _listed(kernels, ("fa2", "cudnn") if peers else ())


def mma_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    return _listed(kernels, ("fa2",) if peers else (), as_sm=80)


def wide_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    names = ("fa2", "cudnn") if peers else ()
    for shape in shapes.WIDE_ATTENTION:
        yield _row(kernels, Problem(shape, True), "causal", names)


def variant_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    row = partial(_row, kernels, peers=("fa2", "cudnn") if peers else ())
    shape = (2, 4096, 16, 128)
    yield row(Problem(shape, True, dtype=torch.float16), "fp16")
    yield row(Problem(shape, True), "deterministic", deterministic=1)
    yield row(Problem(shape, True, key_heads=4), "4 key heads")
    yield row(Problem(shape, True, key_heads=1), "1 key head")
    for other in ((2, 4096, 16, 96), (16, 512, 16, 128), (8, 1000, 16, 64)):
        yield row(Problem(other, True), "causal")


def document_ends(batch: int, length: int) -> torch.Tensor:
    """For each token, where its document ends. The last document of a row is cut short."""
    lengths, table = random.Random(0), []
    for _ in range(batch):
        ends: list[int] = []
        while len(ends) < length:
            count = lengths.randint(*shapes.DOCUMENT_LENGTHS)
            ends += [min(length, len(ends) + count)] * count
        table.append(ends[:length])
    return torch.tensor(table, dtype=torch.int32, device="cuda")


def compiled_flex(ends: torch.Tensor) -> Callable[..., torch.Tensor]:
    def sees(
        row: torch.Tensor, _: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        return (key <= query) & (query < ends[row, key])

    batch, length = ends.shape
    mask = create_block_mask(sees, batch, None, length, length)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def masked_rows(kernels: Kernels, peers: bool) -> Iterator[Row]:
    for shape in shapes.PACKED_ATTENTION:
        ends = document_ends(*shape[:2])
        problem = Problem(shape, True, document_ends=ends)
        others = {"dense causal": Problem(shape, True).ours(kernels)[0]}
        if peers:
            others["flex"] = problem.peer(compiled_flex(ends))[0]
        yield measure(
            ("attention", "bwd", shape, "flashmask"), problem.ours(kernels)[0], None, others
        )

        place = torch.arange(shape[1], device="cuda")
        hidden = (place[:, None] < place) | (place[:, None] >= ends[:, None, None])
        mask = torch.zeros_like(hidden, dtype=problem.q.dtype).masked_fill_(hidden, -torch.inf)
        additive, _ = problem.ours(kernels, mask=mask, row_bounds=None, causal=False)
        yield measure(("attention", "bwd", shape, "additive"), additive, None, others)
