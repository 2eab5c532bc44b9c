"""Draws a few curves as an SVG picture."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 60, 530, 20, 350
COLOURS = "#c0392b", "#1f5fa8", "#2e8b57", "#8a6d1f", "#7b4fa0"


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    rough = (high - low or 1) / 8
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [step * count for count in range(math.floor(low / step), math.floor(high / step) + 2)]


def draw_curves(curves: Mapping[str, Sequence[tuple[float, float]]], across: str, up: str) -> str:
    xs, ys = zip(*(point for curve in curves.values() for point in curve))
    columns, rows = ticks(0, max(xs)), ticks(min(ys), max(ys))
    x_of = lambda x: round(LEFT + (RIGHT - LEFT) * x / columns[-1])
    y_of = lambda y: round(BOTTOM - (BOTTOM - TOP) * (y - rows[0]) / (rows[-1] - rows[0]))
    text = lambda x, y, words, more="": f'<text x="{x}" y="{y}" {more}>{words}</text>'
    centred = 'text-anchor="middle"'
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for x in columns:
        parts.append(f'<path d="M{x_of(x)} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(text(x_of(x), BOTTOM + 18, f"{x:g}", centred))
    for y in rows:
        parts.append(f'<path d="M{LEFT} {y_of(y)}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(text(LEFT - 6, y_of(y) + 4, f"{y:g}", 'text-anchor="end"'))
    parts.append(text((LEFT + RIGHT) // 2, HEIGHT - 10, across, centred))
    parts.append(text(-(TOP + BOTTOM) // 2, 16, up, f'{centred} transform="rotate(-90)"'))
    for number, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=False)):
        places = [(x_of(x), y_of(y)) for x, y in curve]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in places]
        parts.append(text(RIGHT + 16, TOP + 14 + 22 * number, name, f'fill="{colour}"'))
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
    return "\n".join([f'{start}font-family="sans-serif" font-size="13">', *parts, "</svg>", ""])
