"""Fills the template, and keeps the page small whatever the fleet."""

import base64
import hashlib
import math
from datetime import date
from importlib.resources import files
from itertools import count

import jinja2
from markupsafe import Markup

from pipeline.base.errors import UsageError
from pipeline.base.escaping import visible
from pipeline.base.report_format import DamagedDateError
from pipeline.base.storage import Location
from pipeline.base.version import VERSION
from pipeline.report.connection import connect, read_report
from pipeline.report.damage import require_whole
from pipeline.report.page.chart import chart_of
from pipeline.report.page.content import DATES_IN_THE_TREND, Content
from pipeline.report.snapshot import Snapshot

MAX_BYTES = 1_900_000
_LONGEST_TEXT = 160


def write_page(report: Location, wanted: date | None, out: Location) -> tuple[date, list[str]]:
    """Writes the page of one date; for None, of the newest. Returns the date, and warnings."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    run_date, page, damage = read_report(report, lambda snapshot: _page(snapshot.until(wanted)))
    if out.is_local:
        out.fs.makedirs(out.path.rpartition("/")[0] or "/", exist_ok=True)
    with out.create() as stream:
        stream.write(page)
    return run_date, [f"the page's history is cut, as {damage}"] if damage else []


def _page(
    history: Snapshot, damage: DamagedDateError | None = None
) -> tuple[date, bytes, DamagedDateError | None]:
    """A damaged older date cuts the history: the page then starts after it, and says so."""
    run_date = history.runs[-1].run_date
    try:
        for run in reversed(history.runs):
            # Of the dates before the trend, only the manifests are read.
            if run.manifest is None or run in history.runs[-DATES_IN_THE_TREND:]:
                require_whole(run)
        with connect(history, masks_secrets=True) as db:
            content = Content(db, run_date)
            pages = (_render(content, 2**halvings, damage) for halvings in count())
            return run_date, next(page for page in pages if len(page) <= MAX_BYTES), damage
    except DamagedDateError as error:
        if error.run_date == run_date or history.is_outdated():
            raise
        return _page(history.after(error.run_date), error)


def _render(content: Content, thinning: int, damage: DamagedDateError | None) -> bytes:
    assets = files(__package__)
    script, style = ((assets / name).read_text("utf-8") for name in ("page.js", "page.css"))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": _text,
        "count": "{:,}".format,
        "figure": _figure,
        "percent": _percent,
    }
    shown = content.gather(thinning)
    page = environment.get_template("page.html").render(
        shown,
        damage=damage,
        chart=chart_of(shown["runs"].rows[::-1]),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        version=VERSION,
        longest_text=_LONGEST_TEXT,
    )
    return page.encode()


def _text(text: str, longest: int = _LONGEST_TEXT) -> str:
    shown = visible(text[: longest + 1])
    return shown if len(shown) <= longest else f"{shown[:longest]}…"


def _figure(number: float | None, sign: str = "") -> str:
    return "" if number is None else f"{number:{sign}.4g}"


def _percent(share: float) -> str:
    """Never rounded to 0% or 100% unless it is so."""
    tenths = min(max(round(share * 1000), math.ceil(share)), 999 + math.floor(share))
    return f"{tenths / 10:g}%"
