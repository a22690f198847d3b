"""Fills the template with the digest, the worst of each kind and the packs, in bounded space."""

import base64
import hashlib
import shlex
from collections.abc import Sequence
from datetime import date
from functools import partial
from importlib.resources import files
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from pipeline.base import figures
from pipeline.base.errors import UsageError
from pipeline.base.storage import Location
from pipeline.base.version import VERSION
from pipeline.present import sentences
from pipeline.present.page.pack import ENDING, Packs, packs_of
from pipeline.present.page.trend import chart_of
from pipeline.report.connection import Warn
from pipeline.report.date_reader import DateReader, Where, ask
from pipeline.report.questions import digest_of, waivers_of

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
        "version": VERSION,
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
        "text": figures.spelled,
        "quoted": shlex.quote,
        "count": "{:,}".format,
        "counted": figures.counted,
        "percent": figures.percent,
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
