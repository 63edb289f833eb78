"""A benchmark's rows, as JSON and as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any


@dataclass(frozen=True)
class Row:
    op: str
    direction: str  # "fwd" or "bwd"
    shape: Sequence[int]
    layout: str
    ours_us: float
    floor_us: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    dtype: str = "bfloat16"
    megabytes: dict[str, int] = field(default_factory=dict)  # For "ours" and the peers.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Row":
        return cls(
            **{"direction" if key == "pass" else key: value for key, value in fields.items()}
        )

    @property
    def shape_text(self) -> str:
        return " x ".join(map(str, self.shape))

    def as_json(self) -> dict[str, object]:
        return {
            "op": self.op,
            "pass": self.direction,
            "shape": list(self.shape),
            "layout": self.layout,
            "dtype": self.dtype,
            "ours_us": self.ours_us,
            "floor_us": self.floor_us,
            "peers": self.peers,
        } | ({"megabytes": self.megabytes} if self.megabytes else {})


def print_row(row: Row) -> None:
    text = f"{row.op:<16} {row.direction} {row.shape_text:<17} {row.layout:<13} {row.dtype:<8}"
    text += f" {row.ours_us:7.1f} us"
    if row.floor_us:
        text += f"  floor {row.floor_us:.1f} ({row.ours_us / row.floor_us:.2f}x)"
    for name, time in row.peers.items():
        text += f"  {name} {time:.1f} ({time / row.ours_us:.2f}x)"
    for name, megabytes in row.megabytes.items():
        text += f"  {name} {megabytes} MB"
    print(text, flush=True)


def print_summary(rows: Sequence[Row]) -> None:
    for direction in ("fwd", "bwd"):
        chosen = [row for row in rows if row.direction == direction]
        if ratios := [row.ours_us / row.floor_us for row in chosen if row.floor_us]:
            print(f"{direction}: {geometric_mean(ratios):.3f}x the floor, worst {max(ratios):.2f}x")
        if gains := [min(row.peers.values()) / row.ours_us for row in chosen if row.peers]:
            mean = geometric_mean(gains)
            print(f"{direction}: {mean:.3f}x as fast as the best peer, worst {min(gains):.2f}x")
