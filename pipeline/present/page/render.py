"""Fills the template with the digest, the worst of each kind and the trend, in bounded space."""

import base64
import hashlib
import math
import shlex
from collections.abc import Sequence
from datetime import date
from importlib.resources import files
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from pipeline.base import figures
from pipeline.base.errors import UsageError
from pipeline.base.storage import Location
from pipeline.base.version import VERSION
from pipeline.present import sentences
from pipeline.present.page.pack import Packs, packs_of
from pipeline.report.connection import Warn
from pipeline.report.date_reader import DateReader, Row, Where, ask
from pipeline.report.questions import WAIVED_BY_REASON, digest_of

MAX_BYTES = 1_950_000
_DATES_IN_THE_TREND = 90
_DATE_TICKS = 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 920, 16, 196
_FRAME = {"width": 960, "height": 230, "left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM}

_MISSED = """
SELECT doc_id, presence, last_seen, deviations
FROM _history.latest_devices WHERE NOT seen AND presence <> 'gone'"""
_ENDED = """
SELECT path, change, count(*) AS devices
FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
WHERE presence = 'compared' AND change NOT IN ('new', 'persisting') GROUP BY ALL"""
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
    rows: list[Row]
    total: int


class Point(NamedTuple):
    x: float
    y: float
    run: Row


def write_page(
    report: Location, wanted: date | None, where: Where, out: Location, warn: Warn
) -> date:
    """Writes the page of one date; for None, of the newest. Returns the date."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    run_date, page = ask(report, wanted, where, _page, warn)
    if out.is_local:
        out.fs.makedirs(out.path.rpartition("/")[0] or "/", exist_ok=True)
    with out.create() as stream:
        stream.write(page)
    return run_date


def _page(reader: DateReader) -> tuple[date, bytes]:
    """All but the packs is bounded, to a small part of the page. They get the rest."""

    def section(query: str, order: str, limit: int = 10) -> Section:
        rows = reader.rows(
            f"SELECT *, count(*) OVER () AS total FROM ({query}) ORDER BY {order} LIMIT {limit}"
        )
        return Section(rows, rows[0]["total"] if rows else 0)

    digest, trend = digest_of(reader), _trend(reader)
    script, style = (
        (files(__package__) / name).read_text("utf-8") for name in ("page.js", "page.css")
    )
    content = {
        "digest": digest,
        "missed": section(_MISSED, "deviations DESC, last_seen DESC, doc_id"),
        "waivers": section(WAIVED_BY_REASON, "leaves DESC, waiver"),
        "ended": section(_ENDED, "devices DESC, path, change"),
        "labels": section(_FAILING_LABELS, "excess DESC, label, value"),
        "rejects": section("FROM rejects", "source, record", 20),
        "trend": trend,
        "chart": _chart(trend) if trend else None,
        "run": reader.manifest,
        "damage": reader.damage,
        "command": f"twindiff show {shlex.quote(str(reader.snapshot.report))}",
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": Markup(style),
        "version": VERSION,
    }
    template = _environment().get_template("page.html", globals=content)
    room = MAX_BYTES - len(template.render(packs=Packs("", "", 0, 0, 0)).encode())
    return reader.run_date, template.render(packs=packs_of(reader, digest, room)).encode()


def _trend(reader: DateReader) -> list[Row]:
    devices = reader.state_rows("devices", reader.steps[-_DATES_IN_THE_TREND:])
    return reader.rows(
        f"""SELECT *, conforming / seen AS conforming_share FROM (
            SELECT run_date, count(*) AS seen, count(*) FILTER (conforms) AS conforming
            FROM {reader.chosen(f"({devices})")} WHERE seen GROUP BY run_date
        ) JOIN previous_runs USING (run_date) ORDER BY run_date"""
    )


def _chart(runs: Sequence[Row]) -> dict[str, object]:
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
    share_ticks = [(height(percent), percent) for percent in percents]
    return {"points": points, "date_ticks": date_ticks, "share_ticks": share_ticks, **_FRAME}


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": figures.spelled,
        "count": "{:,}".format,
        "counted": figures.counted,
        "percent": figures.percent,
        "sentence": sentences.sentence_of,
        "novelty": sentences.novelty,
        "title": sentences.title,
        "history_note": sentences.history_note,
    }
    environment.tests["quoted"] = lambda part: isinstance(part, sentences.Quoted)
    return environment
