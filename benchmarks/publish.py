"""Prints a benchmark's JSON as the manual's table, and can draw the README's chart."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .report import Row


def read(path: Path) -> tuple[str, list[Row]]:
    document = json.loads(path.read_text())
    return document["gpu"], [Row.from_json(row) for row in document["rows"]]


def markdown(columns: Mapping[str, Sequence[str]]) -> str:
    lines = [list(columns), ["-"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{2 if microseconds < 20 else 0}f}"


def table(rows: Sequence[Row], through_paddle: Sequence[Row]) -> str:
    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    holders = dict.fromkeys(name for row in rows for name in row.megabytes)
    columns = {
        "Operator": [row.op for row in rows],
        "Shape": [row.shape_text for row in rows],
        "Variant": [row.layout for row in rows],
        "Pass": [row.direction for row in rows],
        "Ours": [_time(row.ours_us) for row in rows],
        "Through Paddle": [_time(row.ours_us) for row in through_paddle],
        "Floor": [_time(row.floor_us) for row in rows],
        "Ours / floor": [f"{r.ours_us / r.floor_us:.2f}" if r.floor_us else "" for r in rows],
        **{p: [_time(row.peers.get(p)) for row in rows] for p in peers},
        "Best peer / ours": [
            f"{min(r.peers.values()) / r.ours_us:.2f}" if r.peers else "" for r in rows
        ],
        **{f"MB, {n}": [str(row.megabytes.get(n, "")) for row in rows] for n in holders},
    }
    is_shown = (lambda cells: len(set(cells)) > 1) if len(rows) > 1 else any
    return markdown({title: cells for title, cells in columns.items() if is_shown(cells)})


def _draw(gpu: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    (peer,) = rows[0].peers
    layouts = list(dict.fromkeys(row.layout for row in rows))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"{rows[0].op}: times as fast as {peer} ({gpu}, bf16)")
    passes = {"fwd": "Forward", "bwd": "Backward"}
    for axes, direction in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), passes, strict=True
    ):
        for index, layout in enumerate(layouts):
            chosen = [row for row in rows if (row.direction, row.layout) == (direction, layout)]
            gains = [row.peers[peer] / row.ours_us for row in chosen]
            bars = axes.barh(
                [0.4 * index - 0.2 + k for k in range(len(gains))], gains, 0.38, label=layout
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(range(len(chosen)), [row.shape_text for row in chosen])
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(passes[direction], fontsize=10)
        axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend(loc="center right", fontsize=8, frameon=False)
    figure.supylabel("batch x channels x length", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument(
        "--through-paddle", type=Path, metavar="JSON", help="adds that mode's column"
    )
    parser.add_argument("--chart", type=Path, metavar="PNG", help="for a family with one peer")
    arguments = parser.parse_args()
    gpu, rows = read(arguments.json)
    print(table(rows, read(arguments.through_paddle)[1] if arguments.through_paddle else []))
    if arguments.chart:
        _draw(gpu, rows, arguments.chart)


if __name__ == "__main__":
    main()
