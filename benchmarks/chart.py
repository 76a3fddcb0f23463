"""Draws the README's chart from the JSON that `benchmarks.peers` wrote."""

import argparse
import json
from html import escape
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import ROOT
from benchmarks.peers_report import case_title, fastest_first, rate
from benchmarks.report import figure

_WIDTH, _LABELS, _BARS, _ROW, _TOP = 980, 280, 240, 26, 84
_HOLDS, _COLUMN = 600, 68
_HEADINGS = {
    "labels": "labels",
    "positions": "positions",
    "boundaries": "boundaries",
    "once": "each once",
    "checksums": "checksums",
}
_OURS, _OTHERS, _INK, _FAINT = "#1f6feb", "#afb8c1", "#1f2328", "#59636e"


def draw(results: dict, case: str) -> str:
    loaders = results["loaders"][case]
    fastest = max(map(rate, loaders.values()))
    title = f"{case_title(case)}: million tokens a second"
    note = 'text-anchor="middle" font-size="11"'
    parts = [
        _text(16, 26, title, 'font-size="15" font-weight="600"'),
        _text(16, 45, f"Each in its best format. {results['hardware']}", f'fill="{_FAINT}"'),
        _text(_HOLDS + 5 * _COLUMN // 2, _TOP - 24, "What its batches hold", note),
        *_cells(_TOP - 8, ["ids", *_HEADINGS.values()], f'{note} fill="{_FAINT}"'),
    ]
    for row, key in enumerate(fastest_first(loaders)):
        contender, speed = CONTENDERS[key], rate(loaders[key])
        y, length = _TOP + row * _ROW, max(1, round(_BARS * speed / fastest))
        color, weight = (_OURS, 'font-weight="600"') if contender.order else (_OTHERS, "")
        marks = ["✓" if getattr(contender.holds, name) else "" for name in _HEADINGS]
        parts += [
            _text(_LABELS - 8, y + 14, contender.title, f'text-anchor="end" {weight}'),
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="19" rx="2" fill="{color}"/>',
            _text(_LABELS + length + 6, y + 14, figure(speed), weight),
            *_cells(y + 14, [contender.holds.dtype, *marks], note),
        ]
    height = _TOP + len(loaders) * _ROW + 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" '
            f'fill="{_INK}" role="img">',
            f"<title>{escape(title)}</title>",
            '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _cells(y: int, texts: list[str], attributes: str) -> list[str]:
    return [_text(_HOLDS + n * _COLUMN, y, t, attributes) for n, t in enumerate(texts) if t]


def _text(x: int, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--case", default="long/disk")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "throughput.svg")
    options = parser.parse_args()
    chart = draw(json.loads(options.results.read_text()), options.case)
    options.out.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
