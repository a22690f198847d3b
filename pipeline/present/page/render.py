"""Renders the page: the digest, the top rows of each section, the chart and the packs, in 2 MB."""

import base64
import hashlib
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from importlib.resources import files
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from pipeline import __version__
from pipeline.history.standing import Standing
from pipeline.history.tables import DEVICES, TOTALS
from pipeline.present import sentences
from pipeline.present.page.pack import ENDING, Packs, build_packs
from pipeline.query.connection import Warn
from pipeline.query.date_reader import DateReader, Row, Where, query_date
from pipeline.query.questions import list_waivers, read_digest
from pipeline.support import formatting
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location

_MAX_BYTES = 1_950_000
_MAX_PROBLEMS = 5000
_WAIVERS_SHOWN = 20
_SCRIPTS = ("data.js", "parts.js", "results.js", "filter.js")
_CHART_DATES = 90
_DATE_TICKS = _PERCENT_TICKS = 5
_MIN_EXCESS, _MIN_FAILING = 3.5, 5
"""The thresholds for listing a label's value, as among many values some stand out by chance."""

_NOT_JUDGED = """
SELECT doc_id, presence, last_seen, deviations
FROM _history.latest_devices WHERE presence NOT IN ('compared', 'gone')"""
_ENDED = f"""
SELECT path, {ENDING} AS state, count(*) AS devices
FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
WHERE presence = 'compared' AND change NOT IN ('new', 'persisting') AND deviates IS NOT TRUE
GROUP BY ALL"""
_FAILING_LABELS = f"""
WITH devices AS (FROM _history.latest_devices WHERE presence = 'compared'),
fleet AS (SELECT avg((NOT conforms)::INT) AS rate FROM devices)
SELECT label, value, count(*) AS devices, count(*) FILTER (NOT conforms) AS failing,
    (failing - devices * rate) / nullif(sqrt(devices * rate * (1 - rate)), 0) AS excess
FROM fleet, (
    SELECT conforms, unnest(map_keys(labels)) AS label, unnest(map_values(labels)) AS value
    FROM devices
)
GROUP BY label, value, rate HAVING excess >= {_MIN_EXCESS} AND failing >= {_MIN_FAILING}"""
"""`excess` is a z-score: how far the failure rate of a label's value lies above the fleet's."""


class _Section(NamedTuple):
    rows: Sequence[object]
    total: int


class _ChartPoint(NamedTuple):
    """A date in the chart. Coordinates are percentages, so text keeps its size at any width."""

    x: float
    y: float
    """The share of all known devices that conform. Silent devices lower it."""
    y_of_judged: float | None
    """The share of the judged devices that conform. It rises when drifting devices go silent."""
    run: Row


def write_page(
    report: Location, wanted: date | None, where: Where, top: int, out: Location, warn: Warn
) -> date:
    """Writes the page of the `wanted` date, or of the newest for None. Returns the date."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    run_date, page = query_date(report, wanted, where, partial(_render_page, top=top), warn)
    with out.prepare_to_write().create() as stream:
        stream.write(page)
    return run_date


def _render_page(reader: DateReader, top: int) -> tuple[date, bytes]:
    """Returns the date and its page. The overview gets at most half, and the packs the rest."""

    def section(query: str, order: str, limit: int = 10) -> _Section:
        rows = reader.fetch_rows(
            f"SELECT *, count(*) OVER () AS total FROM ({query}) ORDER BY {order} LIMIT {limit}"
        )
        return _Section(rows, rows[0]["total"] if rows else 0)

    digest, folder = read_digest(reader, min(top, _MAX_PROBLEMS)), files(__package__)
    script = "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    waivers = list_waivers(reader)
    content = {
        "digest": digest,
        "not_judged": section(_NOT_JUDGED, "deviations DESC, last_seen DESC, doc_id"),
        "waivers": _Section(waivers[:_WAIVERS_SHOWN], len(waivers)),
        "moves": section(reader.moved_paths_sql(), "devices DESC, path", 50),
        "ended": section(_ENDED, "devices DESC, path, state"),
        "labels": section(_FAILING_LABELS, "excess DESC, label, value"),
        "rejects": section("FROM rejects WHERE NOT lacks_a_label", "source, record", 20),
        "chart": _lay_out_chart(reader),
        "run": reader.manifest,
        "damage": reader.damage,
        "report": shlex.quote(str(reader.snapshot.report)),
        "where": [f"{name}={value}" for name, values in reader.where.items() for value in values],
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": Markup((folder / "page.css").read_text("utf-8")),
        "version": __version__,
    }
    template = _jinja_environment().get_template("page.html", globals=content)

    def render(packs: Packs) -> bytes:
        return template.render(packs=packs).encode()

    while (size := len(render(Packs(total_rows=1)))) > _MAX_BYTES / 2 and digest.problems:
        del digest.problems[len(digest.problems) * 3 // 4 :]
    return reader.run_date, render(build_packs(reader, _MAX_BYTES - size))


def _lay_out_chart(reader: DateReader) -> dict[str, object]:
    """Lays out the conforming devices by night. A night with no run shows as a gap."""
    runs = [run for run in _totals_by_date(reader) if run["known"]]
    first = runs[0]["run_date"]
    days = (runs[-1]["run_date"] - first).days
    shortfall = 100 * (1 - min(run["conforming"] / run["known"] for run in runs))
    step = next(one for one in (0.25, 0.5, 1, 2.5, 5, 10, 20) if _PERCENT_TICKS * one >= shortfall)
    steps = min(math.floor(shortfall / step) + 1, round(100 / step))

    def height(percent: float) -> float:
        return round(100 * (100 - percent) / (steps * step), 1)

    points = []
    for run in runs:
        x = round(100 * (run["run_date"] - first).days / days, 1) if days else 50
        of_judged = height(100 * run["conforming"] / run["judged"]) if run["judged"] else None
        of_known = height(100 * run["conforming"] / run["known"])
        points.append(_ChartPoint(x, of_known, of_judged, run))
    date_ticks = [points[-1]]
    for point in reversed(points):
        if date_ticks[-1].x - point.x >= 100 / _DATE_TICKS:
            date_ticks.append(point)
    percents = (100 - number * step for number in range(steps + 1))
    share_ticks = [(height(percent), percent) for percent in percents]
    return {"points": points, "date_ticks": date_ticks, "share_ticks": share_ticks}


def _totals_by_date(reader: DateReader) -> Iterator[Row]:
    """Yields the totals of each date, with the standing of the chosen devices."""
    steps, counts = reader.steps[-_CHART_DATES:], defaultdict(list)
    if reader.where:
        devices = reader.filter_devices(f"({reader.scan_states(DEVICES, steps)})")
        query = f"SELECT run_date, presence, conforms, count(*) FROM {devices} GROUP BY ALL"
        for run_date, presence, conforms, count in reader.db.execute(query).fetchall():
            counts[run_date].append((presence, conforms, count))
    for run in reader.fetch_rows(f"FROM ({reader.scan_states(TOTALS, steps)}) ORDER BY run_date"):
        run |= vars(Standing.of(counts[run["run_date"]])) if reader.where else {}
        yield run | {"known": run["judged"] + run["not_judged"]}


def _jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": formatting.format_text,
        "quoted": shlex.quote,
        "count": "{:,}".format,
        "counted": formatting.format_count,
        "percent": formatting.format_percent,
        "sentence": sentences.problem_title,
        "severity": sentences.describe_severity,
        "news": partial(sentences.describe_changes, joined="newly affected"),
        "title": sentences.heading,
        "moves": sentences.describe_moved_paths,
        "problem_counts": sentences.describe_problem_counts,
        "device_notes": sentences.device_notes,
        "history_note": sentences.history_note,
    }
    environment.tests["quoted"] = lambda part: isinstance(part, sentences.Quoted)
    return environment
