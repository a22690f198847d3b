"""Where the points and ticks of the trend lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

WIDTH, HEIGHT = 960, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 920, 16, 196
_DATE_TICKS = 6


class Point(NamedTuple):
    x: float
    y: float
    run: dict[str, Any]


class Chart(NamedTuple):
    points: list[Point]
    date_ticks: list[Point]
    share_ticks: list[tuple[float, float]]
    """The height of each, and its percentage."""
    width: int = WIDTH
    height: int = HEIGHT
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


def chart_of(runs: Sequence[dict[str, Any]]) -> Chart:
    """Dates lie in proportion to time, so that a night with no run shows as a gap."""
    first = runs[0]["run_date"]
    days = (runs[-1]["run_date"] - first).days
    shortfall = 100 * (1 - min(run["conforming_share"] for run in runs))
    step = next(step for step in (0.25, 0.5, 1, 2.5, 5, 10, 20) if 5 * step >= shortfall)
    steps = min(math.floor(shortfall / step) + 1, round(100 / step))

    def height(percent: float) -> float:
        return round(_TOP + (100 - percent) / (steps * step) * (_BOTTOM - _TOP), 1)

    points = []
    for run in runs:
        along = (run["run_date"] - first).days / days if days else 0.5
        x = round(_LEFT + 24 + along * (_RIGHT - _LEFT - 48), 1)
        points.append(Point(x, height(100 * run["conforming_share"]), run))
    date_ticks = [points[-1]]
    for point in reversed(points):
        if date_ticks[-1].x - point.x >= (_RIGHT - _LEFT) / _DATE_TICKS:
            date_ticks.append(point)
    percents = (100 - number * step for number in range(steps + 1))
    return Chart(points, date_ticks, [(height(percent), percent) for percent in percents])
