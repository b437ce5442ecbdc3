"""Where the marks of the report's charts go, in percent of the plot from its top left corner."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from diskreplay.inspection.wording import format_number, format_share

LARGEST = 1e300  # beyond this, the arithmetic of a scale would overflow
Tick = tuple[float, str]
Line = np.ndarray  # a row of x and a row of y


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, values: np.ndarray, margin: float = 0) -> Scale:
        low, high = (float(np.clip(bound, -LARGEST, LARGEST)) for bound in (values.min(), values.max()))
        room = (high - low) * margin if high > low else abs(low) / 10 or 1
        return cls(low - room, high + room)

    def percent(self, values: Any) -> Any:
        return 100 * (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low)

    def ticks(self, as_text: Callable[[float], str], smallest_step: float = 0) -> list[Tick]:
        """About five round values."""
        rough = max((self.high - self.low) / 6, smallest_step)
        if not 0 < rough < math.inf:
            return []
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next((decade * factor for factor in (1, 2, 5) if decade * factor >= rough), decade * 10)
        values = [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(round(self.percent(value), 2), as_text(value)) for value in values]


def line_chart(
    lines: Mapping[str, Line], band: tuple[Line, Line] | None = None, share: bool = False, dots: bool = False
) -> dict[str, Any] | None:
    """Named lines, broken where a value is not finite. None if no value is.

    `band` is the lower and the upper edge of a shaded area. With `share`, the axis runs from 0 to 100%.
    With `dots`, the points are not joined.
    """
    xs, ys = np.concatenate([np.empty((2, 0)), *lines.values(), *(band or ())], axis=1)
    if not np.isfinite(ys).any():
        return None
    across = Scale.around(xs)
    up = Scale(-0.04, 1.04) if share else Scale.around(ys[np.isfinite(ys)], margin=0.06)

    def stretches(line: Line) -> list[list[str]]:
        """The points of each unbroken part."""
        points = zip(across.percent(line[0]), 100 - up.percent(line[1]), np.isfinite(line[1]), strict=True)
        parts = groupby(points, lambda point: point[2])
        joined = [[f"{x:.2f},{y:.2f}" for x, y, _ in part] for is_finite, part in parts if is_finite]
        return [[point] for part in joined for point in part] if dots else joined

    def path(parts: Iterable[list[str]]) -> str:
        # The first point comes twice, so that a lone one shows as a dot.
        return " ".join(f"M{' '.join(points[:1] + points)}" for points in parts)

    edges = zip(*map(stretches, band or ()), strict=True)
    return {
        "lines": {name: path(stretches(line)) for name, line in lines.items()},
        "dots": dots,
        "band": path(lower + upper[::-1] for lower, upper in edges),
        "x_ticks": across.ticks(format_number, smallest_step=1),
        "y_ticks": [
            (round(100 - at, 2), text) for at, text in up.ticks(format_share if share else format_number)
        ],
    }


def timeline_chart(
    timelines: Mapping[str, list[dict[str, Any]]], share: bool = False
) -> dict[str, Any] | None:
    """The means of a summary's timelines by steps added. A lone line of returns also shows their range."""

    def line(points: list[dict[str, Any]], key: str) -> Line:
        return np.array([[point[name] for point in points] for name in ("steps", key)], float)

    band = None
    if len(timelines) == 1 and not share:
        [points] = timelines.values()
        band = line(points, "min"), line(points, "max")
    return line_chart({name: line(points, "mean") for name, points in timelines.items()}, band, share)


def bars(histogram: dict[str, Any]) -> list[dict[str, Any]]:
    """A height and a hint for each bin. A bin with anything in it stays visible."""
    counts, edges = histogram["counts"], histogram["edges"]
    return [
        {
            "height": round(max(2, 100 * count / max(counts)), 1) if count else 0,
            "hint": f"{format_number(low)} to {format_number(high)}: {count / sum(counts):.2%}",
        }
        for count, low, high in zip(counts, edges, edges[1:], strict=False)
    ]
