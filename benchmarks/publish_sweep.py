"""Prints the worst cases of the sweep's JSON as the manual's table, and can plot all of it."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

from .publish import markdown, read
from .report import Row

_COLOURS = {"bfloat16": "tab:blue", "float16": "tab:green", "float32": "tab:orange"}


def _curves(
    rows: Sequence[Row], key: Callable[[Row], tuple[str, ...]]
) -> dict[tuple[str, ...], list[Row]]:
    curves = defaultdict(list)
    for row in rows:
        curves[key(row)].append(row)
    return curves


def _name(row: Row) -> str:
    return row.op if row.layout == "rows" else f"conv, {row.layout}"


def _over_floor(row: Row, microseconds: float) -> float:
    assert row.floor_us
    return microseconds / row.floor_us


def _worst(rows: Sequence[Row], ratio: Callable[[Row], float]) -> str:
    row = max(rows, key=ratio)
    return f"{ratio(row):.2f} ({row.shape[-1]}, {row.dtype})"


def table(rows: Sequence[Row]) -> str:
    curves = _curves(rows, lambda row: (_name(row), row.direction))
    columns = {
        "Operator": [name for name, _ in curves],
        "Pass": [direction for _, direction in curves],
        "Worst ours / floor": [
            _worst(c, lambda r: _over_floor(r, r.ours_us)) for c in curves.values()
        ],
    }
    if all(row.peers for row in rows):
        columns["Worst ours / best peer"] = [
            _worst(c, lambda r: r.ours_us / min(r.peers.values())) for c in curves.values()
        ]
    return markdown(columns)


def table_of_gains(rows: Sequence[Row]) -> str:
    """How many times as fast as the best peer each operator is in each layout."""

    def gain(row: Row) -> float:
        return min(row.peers.values()) / row.ours_us

    curves = _curves(rows, lambda row: (row.op, row.layout))
    worst = [min(curve, key=gain) for curve in curves.values()]
    return markdown(
        {
            "Operator": [op for op, _ in curves],
            "Layout": [layout for _, layout in curves],
            "Best peer / ours": [f"{geometric_mean(map(gain, c)):.2f}" for c in curves.values()],
            "Worst": [f"{gain(row):.2f} ({row.shape_text})" for row in worst],
        }
    )


def table_by_tokens(rows: Sequence[Row]) -> str:
    """A column for each weight. A cell has our time in each layout, and then the peer's."""
    columns = {"Tokens": [*dict.fromkeys(str(row.shape[0]) for row in rows)]}
    for (weight,), own in _curves(rows, lambda row: (row.shape_text.partition(" x ")[2],)).items():
        cells = _curves(own, lambda row: (row.shape_text,)).values()
        times = ([*(row.ours_us for row in cell), *cell[0].peers.values()] for cell in cells)
        columns[weight] = [" / ".join(f"{time:.0f}" for time in cell) for cell in times]
    return markdown(columns)


def _draw(gpu: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.2), layout="constrained")
    has_peers = all(row.peers for row in rows)
    legend = ": ours solid, the best peer dotted" if has_peers else ""
    figure.suptitle(f"Time over the floor{legend} ({gpu})")
    panels = _curves(rows, lambda row: (_name(row), row.direction))
    grid = figure.subplots(2, len(panels) // 2, sharex="col", sharey=True)
    for axes, (title, panel) in zip(grid.T.flat, panels.items(), strict=True):
        for (dtype,), curve in _curves(panel, lambda row: (row.dtype,)).items():
            sizes = [row.shape[-1] for row in curve]
            ours = [_over_floor(row, row.ours_us) for row in curve]
            axes.plot(sizes, ours, ".-", color=_COLOURS[dtype], label=dtype)
            if has_peers:
                peers = [_over_floor(row, min(row.peers.values())) for row in curve]
                axes.plot(sizes, peers, ":", color=_COLOURS[dtype])
        axes.set(xscale="log", ylim=(0.9, 3 if has_peers else 1.5))
        axes.set_title(", ".join(title), fontsize=10)
        if title[1] == "bwd":
            axes.set_xlabel("width" if panel[0].layout == "rows" else "length")
    grid[0, 0].legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish_sweep", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, metavar="PNG")
    arguments = parser.parse_args()
    gpu, rows = read(arguments.json)
    print(table(rows))
    if arguments.chart:
        _draw(gpu, rows, arguments.chart)


if __name__ == "__main__":
    main()
