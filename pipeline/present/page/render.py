"""Fills the template, and keeps the page small whatever the fleet."""

import base64
import hashlib
import shlex
from datetime import date
from importlib.resources import files

import jinja2
from markupsafe import Markup

from pipeline.base.errors import UsageError
from pipeline.base.storage import Location
from pipeline.base.version import VERSION
from pipeline.present import figures, sentences, summary
from pipeline.present.page.chart import chart_of
from pipeline.present.page.content import content_of
from pipeline.present.page.pack import Packs, packs_of
from pipeline.report.digest import digest_of
from pipeline.report.history import History, read_history
from pipeline.report.night import Where

MAX_BYTES = 1_950_000


def write_page(
    report: Location, wanted: date | None, where: Where, out: Location
) -> tuple[date, list[str]]:
    """Writes the page of one date; for None, of the newest. Returns the date, and warnings."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder, and has to be a file")
    (run_date, page), warnings = read_history(
        report, wanted, lambda one: (one.run_date, _page(one, where))
    )
    if out.is_local:
        out.fs.makedirs(out.path.rpartition("/")[0] or "/", exist_ok=True)
    with out.create() as stream:
        stream.write(page)
    return run_date, warnings


def _page(history: History, where: Where) -> bytes:
    """All but the packs is bounded, to a small part of the page. They get the rest."""
    digest = digest_of(history, where)
    content = content_of(history, digest)
    script, style = (
        (files(__package__) / name).read_text("utf-8") for name in ("page.js", "page.css")
    )
    template = _environment().get_template(
        "page.html",
        globals=content
        | {
            "digest": digest,
            "damage": history.damage,
            "chart": chart_of(content["trend"]) if content["trend"] else None,
            "command": f"twindiff show {shlex.quote(str(history.snapshot.report))}",
            "script": Markup(script),
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            "style": Markup(style),
            "version": VERSION,
        },
    )
    room = MAX_BYTES - len(template.render(packs=Packs("", "", 0, 0, 0)).encode())
    return template.render(packs=packs_of(history, room)).encode()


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
        "title": summary.title,
        "history_note": summary.history_note,
    }
    environment.tests["quoted"] = lambda part: isinstance(part, sentences.Quoted)
    return environment
