"""Draws the loss curves as SVG. Two lines and two axes are not worth a plotting library."""

import math
from dataclasses import dataclass
from typing import Self

from lit_llm.checkpoint.history import Curve

_WIDTH = 720
_HEIGHT = 360
_LEFT = 64
_RIGHT = 672
_TOP = 44
_BOTTOM = 308
_LINES = {"train/loss": ("training", "#0072b2"), "val/loss": ("validation", "#d55e00")}
_MOST_DOTS = 40


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    start: int  # in pixels
    end: int

    @classmethod
    def around(cls, values: list[float], start: int, end: int, least_gap: float = 0) -> Self:
        """An axis with round ticks, the outer ones beyond all `values`."""
        low = min(values)
        high = max(values)
        rough = max(high - low, 1e-3 * abs(high), 6 * least_gap, 1e-9) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first = math.floor(low / gap)
        return cls([number * gap for number in range(first, max(math.ceil(high / gap), first + 1) + 1)], start, end)

    def __call__(self, value: float) -> str:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return f"{self.start + share * (self.end - self.start):.1f}"


def loss_plot(curves: dict[str, Curve]) -> str | None:
    """The SVG of a run's `curves`, if they include a loss. It holds only numbers and fixed words."""
    shown = {tag: curves[tag] for tag in _LINES if tag in curves}
    if not shown:
        return None
    x = _Axis.around([0, *(step for curve in shown.values() for step in curve.steps)], _LEFT, _RIGHT, least_gap=1)
    y = _Axis.around([mean for curve in shown.values() for mean in curve.means], _BOTTOM, _TOP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
        ' font-family="sans-serif" font-size="13" fill="#333">',
        "<title>Loss by step</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',  # or a dark page would hide the labels
        *_grid(x, y),
    ]
    for number, (tag, curve) in enumerate(shown.items()):
        name, colour = _LINES[tag]
        points = [(x(step), y(mean)) for step, mean in zip(curve.steps, curve.means, strict=True)]
        path = " ".join(map(",".join, points))
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(points) <= _MOST_DOTS:
            parts += [f'<circle cx="{across}" cy="{down}" r="3" fill="{colour}"/>' for across, down in points]
        left = _LEFT + 110 + 260 * number
        label = f"{name} (means of {curve.span:,})" if curve.span > 1 else name
        parts.append(f'<path d="M{left} 20h20" stroke="{colour}" stroke-width="3"/>')
        parts.append(f'<text x="{left + 26}" y="24">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _grid(x: _Axis, y: _Axis) -> list[str]:
    parts = [
        f'<text x="{_LEFT - 8}" y="24" text-anchor="end">loss</text>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 42}" text-anchor="middle">step</text>',
    ]
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    for tick in x.ticks:
        parts.append(f'<path d="M{x(tick)} {_BOTTOM}v5" stroke="#999"/>')
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 20}" text-anchor="middle">{tick:,.0f}</text>')
    return parts
