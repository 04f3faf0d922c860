"""Draw the ratios in a results file as an SVG bar chart."""

import argparse
import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from bridge.files import replacing

_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 760, 130, 200, 56, 16, 12
_COLOURS = ["#1f5fa8", "#e08a1e", "#3c8f5a", "#8a5aa8"]


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def draw(report: dict[str, Any]) -> str:
    rows = report["worst"]
    counts = sorted({row["threads"] for row in rows})
    colours = {count: _COLOURS[index % len(_COLOURS)] for index, count in enumerate(counts)}
    unit = (_WIDTH - _LEFT - _RIGHT) / max([1, *(row["ratio"] for row in rows)])
    shapes = [
        _text(
            12, 20, f"Fastest peer's time / ours in the worst flow, for {report['target']} (longer is better)"
        )
    ]
    for index, count in enumerate(counts):
        x: float = _LEFT + 110 * index
        shapes += [
            _box(x, 32, 12, 12, colours[count]),
            _text(x + 18, 43, f"{count} thread{'s' * (count > 1)}"),
        ]
    y, labels = _TOP, []
    for name in dict.fromkeys(row["workload"] for row in rows):
        group = [row for row in rows if row["workload"] == name]
        shapes.append(_text(_LEFT - 8, y + len(group) * _BAR / 2 + 3, name, "end"))
        for row in group:
            shapes.append(_box(_LEFT, y, row["ratio"] * unit, _BAR - 2, colours[row["threads"]]))
            x = _LEFT + max(1, row["ratio"]) * unit + 6
            labels.append(
                _text(x, y + _BAR - 5, f"{row['ratio']:.2f} ({row['fastest_peer']}, {row['flow']})")
            )
            y += _BAR
        y += _GAP
    parity = [_box(_LEFT + unit, _TOP - 4, 1, y - _TOP, "#222"), _text(_LEFT + unit, y + 10, "1", "middle")]
    height = y + 20
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([opening, _box(0, 0, _WIDTH, height, "#fff"), *shapes, *parity, *labels, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="written by `python -m benchmarks --json`")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    with replacing(args.svg) as file:
        file.write(draw(json.loads(args.results.read_text())).encode())
