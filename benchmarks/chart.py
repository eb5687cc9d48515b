"""The summary's speed-ups as a bar chart in SVG."""

import math
from html import escape

from benchmarks.summary import cells, lines

LABELS, BARS, PITCH, TOP = 290, 420, 16, 44  # Pixels.


def render(record: dict) -> str:
    rows = [line for line in lines(record) if line.peer and line.contender != "user-model"]
    most = math.ceil(max((line.speedup for line in rows), default=1))
    unit, bottom = BARS / most, TOP + PITCH * len(rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-size="14">Times as fast as the fastest peer</text>',
    ]
    for nth, line in enumerate(rows):
        y, cell, length = TOP + PITCH * nth, cells(line), unit * line.speedup
        label = escape(f"{cell['Suite']}, {cell['Graph']}, {line.row['name']}")
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 10}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="12" fill="#2b6cb0"/>',
            f'<text x="{LABELS + length + 5:.0f}" y="{y + 10}">{line.speedup:.1f}</text>',
        ]
    even = f"{LABELS + unit:.0f}"
    parts += [
        f'<path d="M{even} {TOP - 4}V{bottom}" stroke="#c05621" stroke-dasharray="3"/>',
        f'<text x="{even}" y="{TOP - 8}" text-anchor="middle" fill="#c05621">peer</text>',
    ]
    size = f'width="{LABELS + BARS + 50}" height="{bottom + 10}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([start, *parts, "</svg>\n"])
