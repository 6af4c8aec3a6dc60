"""Draws how many times as fast cuarrow is as each peer, as bars on a logarithmic axis."""

from dataclasses import dataclass
from html import escape
from math import ceil, floor, log10

from .results import FigureError, Result
from .tables import Comparison, Table, format_number

# In pixels. The labels of the cases end at LABELS_END, and the axis runs from AXIS_START to AXIS_END.
WIDTH, LABELS_END, AXIS_START, AXIS_END, ROW, TOP = 900, 290, 310, 720, 17, 66
# The chart paints its own background, so it is legible even if a viewer's theme differs from the page's.
STYLE = """<style>
.paper { fill: #ffffff } .ink { fill: #1f2328 } .faint { fill: #59636e } .grid { fill: #d8dee4 }
.win { fill: #2a7ab0 } .loss { fill: #c4501b }
@media (prefers-color-scheme: dark) {
  .paper { fill: #0d1117 } .ink { fill: #e6edf3 } .faint { fill: #9ea7b3 } .grid { fill: #30363d }
  .win { fill: #58a6e0 } .loss { fill: #f0883e }
}
</style>"""


@dataclass(frozen=True)
class Bar:
    case: str
    peer: str
    times_as_fast: float


def bars(table: Table, comparison: Comparison, results: list[Result]) -> list[Bar]:
    """Raises `FigureError` if a side of the comparison has no result."""
    speeds: dict[str, dict[str, float]] = {who: {} for who in (comparison.ours, *comparison.peers)}
    for result in results:
        if (result.benchmark, result.unit) == (table.benchmark, comparison.unit) and result.who in speeds:
            if result.value <= 0:
                raise FigureError(f"a compared value must be above zero: {result}")
            speeds[result.who][result.case] = result.value if result.unit.endswith("/s") else 1 / result.value
    ours = speeds[comparison.ours]
    for who, cases in speeds.items():
        if not cases.keys() & ours.keys():
            raise FigureError(f"the table {table.benchmark!r} has no result of {who!r} to compare")
    found = []
    for case, speed in ours.items():
        if peers := [(speeds[peer][case], peer) for peer in comparison.peers if case in speeds[peer]]:
            fastest, peer = max(peers)
            found.append(Bar(case, peer, speed / fastest))
    return found


def draw(sections: list[tuple[str, list[Bar]]]) -> str:
    """An SVG image of the bars under their titles."""
    powers = [0, *(log10(bar.times_as_fast) for _, section in sections for bar in section)]
    lowest, highest = min(floor(min(powers)), -1), max(ceil(max(powers)), 1)

    def x_of(power: float) -> float:
        return AXIS_START + (AXIS_END - AXIS_START) * (power - lowest) / (highest - lowest)

    shapes, y = [], TOP
    for title, section in sections:
        shapes.append(_text(10, y + 18, title, "ink", 'font-weight="bold"'))
        y += ROW + 7
        for bar in section:
            start, end = sorted((x_of(0), x_of(log10(bar.times_as_fast))))
            kind, size = "win" if bar.times_as_fast >= 1 else "loss", max(end - start, 2)
            left = start if kind == "win" else end - size
            figure = f"{format_number(bar.times_as_fast)}× {bar.peer}"
            shapes += [
                _text(LABELS_END, y + 11, bar.case, "ink", 'text-anchor="end"'),
                f'<rect class="{kind}" x="{left:.1f}" y="{y + 1}" width="{size:.1f}" height="12"/>',
                _text(end + 7, y + 11, figure, "faint" if kind == "win" else "loss"),
            ]
            y += ROW
    frame = [
        '<rect class="paper" width="100%" height="100%"/>',
        _text(
            10,
            22,
            "How many times as fast cuarrow is as each peer",
            "ink",
            'font-weight="bold" font-size="15"',
        ),
        _text(x_of(0) - 7, 42, "← slower", "loss", 'text-anchor="end"'),
        _text(x_of(0) + 7, 42, "faster →", "win"),
    ]
    for power in range(lowest, highest + 1):
        line = f'x="{x_of(power) - 0.5:.1f}" y="{TOP}" width="1" height="{y + 4 - TOP}"'
        frame.append(f'<rect class="{"grid" if power else "faint"}" {line}/>')
        for label_y in (TOP - 6, y + 18):
            frame.append(_text(x_of(power), label_y, f"{10**power:,}×", "faint", 'text-anchor="middle"'))
    size_and_font = f'width="{WIDTH}" height="{y + 28}" font-family="sans-serif" font-size="12"'
    root = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 28}" {size_and_font}>'
    return "\n".join([root, STYLE, *frame, *shapes, "</svg>\n"])


def _text(x: float, y: int, markdown: str, colour: str, *attributes: str) -> str:
    start = " ".join([f'<text class="{colour}" x="{x:.0f}" y="{y}"', *attributes])
    return f"{start}>{escape(markdown.replace('`', ''), quote=False)}</text>"
