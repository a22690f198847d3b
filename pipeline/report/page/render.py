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
from pipeline.base.report_format import choose_date
from pipeline.base.storage import Location
from pipeline.base.version import VERSION
from pipeline.report.page.chart import chart_of
from pipeline.report.page.content import Content
from pipeline.report.views import connect

MAX_BYTES = 1_900_000
_LONGEST_TEXT = 160


def write_page(report: Location, wanted: date | None, out: Location) -> date:
    """The page of one date; for None, of the newest."""
    run_date = choose_date(report, wanted)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    with connect(report) as db:
        content = Content(db, run_date)
        pages = (_render(content, 2**halvings) for halvings in count())
        page = next(page for page in pages if len(page) <= MAX_BYTES)
    if out.is_local:
        out.fs.makedirs(out.path.rpartition("/")[0] or "/", exist_ok=True)
    with out.create() as stream:
        stream.write(page)
    return run_date


def _render(content: Content, thinning: int) -> bytes:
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
