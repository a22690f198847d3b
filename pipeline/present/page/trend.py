"""Lays out the page's chart of the devices that conform, night by night."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.history.standing import Standing
from pipeline.history.tables import DEVICES, TOTALS
from pipeline.report.date_reader import DateReader, Row

_DATES = 90
_DATE_TICKS = 5


class Point(NamedTuple):
    """Its places are percentages of the chart, so that its text keeps its size at any width."""

    x: float
    y: float
    """The share of all known devices that conform. Silence lowers it."""
    y_of_judged: float | None
    """Their share of the judged. It rises when drifting devices go silent."""
    run: Row


def chart_of(reader: DateReader) -> dict[str, object]:
    """Dates lie in proportion to time, so that a night with no run shows as a gap."""
    runs = [run for run in _runs(reader) if run["known"]]
    first = runs[0]["run_date"]
    days = (runs[-1]["run_date"] - first).days
    shortfall = 100 * (1 - min(run["conforming"] / run["known"] for run in runs))
    step = next(step for step in (0.25, 0.5, 1, 2.5, 5, 10, 20) if 5 * step >= shortfall)
    steps = min(math.floor(shortfall / step) + 1, round(100 / step))

    def height(percent: float) -> float:
        return round(100 * (100 - percent) / (steps * step), 1)

    points = []
    for run in runs:
        x = round(100 * (run["run_date"] - first).days / days, 1) if days else 50
        of_judged = height(100 * run["conforming"] / run["judged"]) if run["judged"] else None
        points.append(Point(x, height(100 * run["conforming"] / run["known"]), of_judged, run))
    date_ticks = [points[-1]]
    for point in reversed(points):
        if date_ticks[-1].x - point.x >= 100 / _DATE_TICKS:
            date_ticks.append(point)
    percents = (100 - number * step for number in range(steps + 1))
    share_ticks = [(height(percent), percent) for percent in percents]
    return {"points": points, "date_ticks": date_ticks, "share_ticks": share_ticks}


def _runs(reader: DateReader) -> Iterator[Row]:
    """Yields the totals of each date, with the standing of the chosen devices."""
    steps, counts = reader.steps[-_DATES:], defaultdict(list)
    if reader.where:
        devices = reader.chosen(f"({reader.state_rows(DEVICES, steps)})")
        query = f"SELECT run_date, presence, conforms, count(*) FROM {devices} GROUP BY ALL"
        for run_date, presence, conforms, count in reader.db.execute(query).fetchall():
            counts[run_date].append((presence, conforms, count))
    for run in reader.rows(f"FROM ({reader.state_rows(TOTALS, steps)}) ORDER BY run_date"):
        run |= vars(Standing.of(counts[run["run_date"]])) if reader.where else {}
        yield run | {"known": run["judged"] + run["not_judged"]}
