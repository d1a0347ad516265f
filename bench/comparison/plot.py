"""Log-log line charts as SVG."""

import math
from xml.sax.saxutils import escape

from .cases import size_text

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 70, 690, 56, 350
# Told apart with any colour vision.
COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#E69F00"]

Points = dict[int, float]  # by message size


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def grid_line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="#ddd"/>'


def chart(title: str, unit: str, series: dict[str, Points], limit: Points) -> str:
    everything = [*series.values(), limit]
    powers = [round(math.log2(size)) for points in everything for size in points]
    values = [value for points in everything for value in points.values()]
    first, last = min(powers), max(max(powers), min(powers) + 1)
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(size) - first) / (last - first)

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low)

    def line(points: Points, style: str) -> str:
        path = " ".join(f"{x(size):.1f},{y(value):.1f}" for size, value in sorted(points.items()))
        return f'<polyline points="{path}" fill="none" stroke-width="2" {style}/>'

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
              text(LEFT, 22, title, "start", 'font-size="15" font-weight="bold"'),
              text((LEFT + RIGHT) / 2, HEIGHT - 12, "message size in bytes"),
              text(-(TOP + BOTTOM) / 2, 16, unit, more='transform="rotate(-90)"')]
    for size in (1 << power for power in range(last, first - 1, -2)):
        shapes += [grid_line(x(size), TOP, x(size), BOTTOM), text(x(size), BOTTOM + 17, size_text(size))]
    for value in (10.0**power for power in range(low, high + 1)):
        shapes += [grid_line(LEFT, y(value), RIGHT, y(value)), text(LEFT - 6, y(value) + 4, f"{value:g}", "end")]
    for number, (name, points) in enumerate(series.items()):
        colour = COLOURS[number % len(COLOURS)]
        shapes += [line(points, f'stroke="{colour}"'),
                   text(LEFT + 90 * number, TOP - 12, f"\u25cf {name}", "start", f'fill="{colour}"')]
        shapes += [f'<circle cx="{x(size):.1f}" cy="{y(value):.1f}" r="2.5" fill="{colour}"/>'
                   for size, value in points.items()]
    if limit:
        shapes += [line(limit, 'stroke="#666" stroke-dasharray="5 4"'),
                   text(LEFT + 90 * len(series), TOP - 12, "- - limit", "start", 'fill="#666"')]
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
                      ' font-family="sans-serif" font-size="12">', *shapes, "</svg>\n"])
