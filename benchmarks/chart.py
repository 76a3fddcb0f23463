"""Draws the README's chart from the JSON that `benchmarks.peers` wrote."""

import argparse
import json
from html import escape
from pathlib import Path

from benchmarks.isolation import ROOT
from benchmarks.peers_report import case_title, rate
from benchmarks.report import figure

_WIDTH, _LABELS, _BARS, _ROW, _TOP = 720, 190, 460, 26, 62
_OURS, _OTHERS, _INK, _FAINT = "#1f6feb", "#afb8c1", "#1f2328", "#59636e"


def draw(results: dict, case: str) -> str:
    loaders = sorted(results["loaders"][case].items(), key=lambda item: -rate(item[1]))
    fastest = rate(loaders[0][1])
    title = f"{case_title(case)}: million tokens a second"
    parts = [
        _text(16, 26, title, 'font-size="15" font-weight="600"'),
        _text(16, 45, f"Each in its best format. {results['hardware']}", f'fill="{_FAINT}"'),
    ]
    for row, (key, loader) in enumerate(loaders):
        y, length = _TOP + row * _ROW, max(1, round(_BARS * rate(loader) / fastest))
        color, weight = (_OURS, 'font-weight="600"') if key == "tokenstream" else (_OTHERS, "")
        name = loader["title"] + " †" * (key == "litdata-tokens")
        parts += [
            _text(_LABELS - 8, y + 14, name, f'text-anchor="end" {weight}'),
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="19" rx="2" fill="{color}"/>',
            _text(_LABELS + length + 6, y + 14, figure(rate(loader)), weight),
        ]
    height = _TOP + len(loaders) * _ROW + 10
    if "litdata-tokens" in dict(loaders):
        note = "† Uncompressed blocks of input_ids: no document boundaries, labels or positions."
        parts.append(_text(16, height + 6, note, f'fill="{_FAINT}"'))
        height += 20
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
