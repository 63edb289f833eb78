"""Writes the tables of docs/benchmarks.md from benchmarks/results: python -m benchmarks.manual"""

import re
from pathlib import Path

from . import publish, publish_sweep

_RESULTS = Path(__file__).with_name("results")
_TABLE = re.compile(r"^(<!-- (\S+)\.json -->\n)(?:\|.*\n)*", re.MULTILINE)


def _table(family: str) -> str:
    rows, through_paddle = publish.read(_RESULTS / f"{family}.json")[1], []
    if family == "sweep":
        return publish_sweep.table(rows)
    if family == "weight-only-sweep":
        return publish_sweep.table_by_tokens(rows)
    if family == "small":
        return publish_sweep.table_of_gains(rows)
    # Decoding's host times are of other calls, and have a table of their own.
    if family != "decode" and (path := _RESULTS / f"{family}-through-paddle.json").exists():
        through_paddle = publish.read(path)[1]
    return publish.table(rows, through_paddle)


def with_current_tables(page: str) -> str:
    """Each table follows a comment that names its file."""
    return _TABLE.sub(lambda match: f"{match[1]}{_table(match[2])}\n", page)


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "docs/benchmarks.md"
    path.write_text(with_current_tables(path.read_text("utf-8")), "utf-8")
