"""Lays out the page's chart of the devices that conform, night by night.

Fills the template with the digest, the worst of each kind and the packs, in bounded space.
"""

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
from pipeline.present.page.pack import ENDING, Packs, packs_of
from pipeline.query.connection import Warn
from pipeline.query.date_reader import DateReader, Row, Where, ask
from pipeline.query.questions import digest_of, waivers_of
from pipeline.support import formatting
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location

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


MAX_BYTES = 1_950_000
_MOST_PROBLEMS = 5000
_WAIVERS_SHOWN = 20
_SCRIPTS = ("data.js", "parts.js", "results.js", "filter.js")

_NOT_JUDGED = """
SELECT doc_id, presence, last_seen, deviations
FROM _history.latest_devices WHERE presence NOT IN ('compared', 'gone')"""
_ENDED = f"""
SELECT path, {ENDING} AS state, count(*) AS devices
FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
WHERE presence = 'compared' AND change NOT IN ('new', 'persisting') AND deviates IS NOT TRUE
GROUP BY ALL"""
_FAILING_LABELS = """
WITH devices AS (FROM _history.latest_devices WHERE presence = 'compared'),
fleet AS (SELECT avg((NOT conforms)::INT) AS rate FROM devices)
SELECT label, value, count(*) AS devices, count(*) FILTER (NOT conforms) AS failing,
    (failing - devices * rate) / nullif(sqrt(devices * rate * (1 - rate)), 0) AS excess
FROM fleet, (
    SELECT conforms, unnest(map_keys(labels)) AS label, unnest(map_values(labels)) AS value
    FROM devices
)
GROUP BY label, value, rate HAVING excess >= 3.5 AND failing >= 5"""
"""`excess` is by how many standard deviations more of a value's devices fail than of the fleet."""


class Section(NamedTuple):
    rows: Sequence[object]
    total: int


def write_page(
    report: Location, wanted: date | None, where: Where, top: int, out: Location, warn: Warn
) -> date:
    """Writes the page of one date; for None, of the newest. Returns the date."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    run_date, page = ask(report, wanted, where, partial(_page, top=top), warn)
    with out.ready_to_write().create() as stream:
        stream.write(page)
    return run_date


def _page(reader: DateReader, top: int) -> tuple[date, bytes]:
    """The overview takes at most half of the page, and the packs get the rest."""

    def section(query: str, order: str, limit: int = 10) -> Section:
        rows = reader.rows(
            f"SELECT *, count(*) OVER () AS total FROM ({query}) ORDER BY {order} LIMIT {limit}"
        )
        return Section(rows, rows[0]["total"] if rows else 0)

    digest, folder = digest_of(reader, min(top, _MOST_PROBLEMS)), files(__package__)
    script = "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    waivers = waivers_of(reader)
    content = {
        "digest": digest,
        "not_judged": section(_NOT_JUDGED, "deviations DESC, last_seen DESC, doc_id"),
        "waivers": Section(waivers[:_WAIVERS_SHOWN], len(waivers)),
        "moves": section(reader.moves(), "devices DESC, path", 50),
        "ended": section(_ENDED, "devices DESC, path, state"),
        "labels": section(_FAILING_LABELS, "excess DESC, label, value"),
        "rejects": section("FROM rejects WHERE NOT lacks_a_label", "source, record", 20),
        "chart": chart_of(reader),
        "run": reader.manifest,
        "damage": reader.damage,
        "report": shlex.quote(str(reader.snapshot.report)),
        "where": [f"{name}={value}" for name, values in reader.where.items() for value in values],
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": Markup((folder / "page.css").read_text("utf-8")),
        "version": __version__,
    }
    template = _environment().get_template("page.html", globals=content)

    def rendered(packs: Packs) -> bytes:
        return template.render(packs=packs).encode()

    while (size := len(rendered(Packs(rows_in_all=1)))) > MAX_BYTES / 2 and digest.problems:
        del digest.problems[len(digest.problems) * 3 // 4 :]
    return reader.run_date, rendered(packs_of(reader, MAX_BYTES - size))


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": formatting.spelled,
        "quoted": shlex.quote,
        "count": "{:,}".format,
        "counted": formatting.counted,
        "percent": formatting.percent,
        "sentence": sentences.sentence_of,
        "severity": sentences.severity_of,
        "news": partial(sentences.news_of, joined="newly affected"),
        "title": sentences.title,
        "moves": sentences.moves,
        "problem_counts": sentences.problem_counts,
        "device_notes": sentences.device_notes,
        "history_note": sentences.history_note,
    }
    environment.tests["quoted"] = lambda part: isinstance(part, sentences.Quoted)
    return environment
