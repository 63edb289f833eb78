"""Lets PaddleNLP's own expert blocks run on Paddle 3, to be compared with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import paddle


@contextmanager
def corrected_paddle() -> Iterator[None]:
    """As on Paddle 2.6, `where` gives columns of indices, and `cumsum` keeps int32.

    And no gradient passes through a bool. Paddle would round it to 1, and add that to the gradient
    of Qwen2-MoE's and DeepSeek-V2's scores.
    """
    where, cumsum, cast = paddle.where, paddle.cumsum, paddle.cast

    def where_in_columns(condition: Any, *values: Any, **options: Any) -> Any:
        result = where(condition, *values, **options)
        return result if values or options else [axis.reshape([-1, 1]) for axis in result]

    def cumsum_in_int32(x: Any, *arguments: Any, **options: Any) -> Any:
        result = cumsum(x, *arguments, **options)
        return result.astype(x.dtype) if x.dtype == paddle.int32 else result

    def cast_constant_bools(x: Any, dtype: Any) -> Any:
        return cast(x.detach() if x.dtype == paddle.bool else x, dtype)

    corrected: Any = {
        "where": where_in_columns,
        "cumsum": cumsum_in_int32,
        "cast": cast_constant_bools,
    }
    with mock.patch.multiple(paddle, **corrected):
        yield
