"""`weight_only_linear` on the CPU, beside Paddle's matmul: python -m benchmarks.weight_only_cpu"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_kernels import quantize_weight, weight_only_linear, weight_only_linear_ref

from .publish import markdown
from .wall_clock import wall_times

_SIZE, _TOKENS = 4096, (1, 4, 16, 64)
_WEIGHTS = 16  # Used in turn, as a model's are, so that none stays in a cache.


def _with_each(product: Callable[..., Tensor], x: Tensor, weights: Sequence[Any]) -> None:
    for weight in weights:
        product(x, weight)


def main() -> None:
    paddle.set_device("cpu")
    dense = [paddle.randn([_SIZE, _SIZE]) for _ in range(_WEIGHTS)]
    forms = {"int4, groups of 128": (4, 128), "int8, by column": (8, None)}
    quantized = {name: [quantize_weight(w, *form) for w in dense] for name, form in forms.items()}
    columns = {"Tokens": [*map(str, _TOKENS)]}
    for tokens in _TOKENS:
        x = paddle.randn([tokens, _SIZE])
        calls = {"Paddle's matmul": partial(_with_each, paddle.matmul, x, dense)}
        for name, weights in quantized.items():
            exact = weight_only_linear_ref(x.astype("float64"), weights[0]).numpy()
            error = np.linalg.norm(weight_only_linear(x, weights[0]).numpy() - exact)
            if not error <= 1e-5 * np.linalg.norm(exact):
                raise SystemExit(f"error: weight_only_linear differs from float64 for {name}")
            calls[name] = partial(_with_each, weight_only_linear, x, weights)
        for name, time in wall_times(calls, lambda: None).items():
            columns.setdefault(name, []).append(f"{time / _WEIGHTS:.0f}")
    print(markdown(columns))


if __name__ == "__main__":
    main()
