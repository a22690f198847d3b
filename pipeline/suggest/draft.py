"""Puts a draft together: arrays first, then the values outside them, extras and secrets."""

from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from pipeline.base.figures import counted
from pipeline.base.pointers import ancestors
from pipeline.base.storage import Location
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.report.connection import masked_tables
from pipeline.suggest.arrays import namings
from pipeline.suggest.counting import with_counts
from pipeline.suggest.demands import Demands
from pipeline.suggest.extras import extras
from pipeline.suggest.families import as_written, entries_for
from pipeline.suggest.proposals import FEWEST_DEVICES, Proposal, as_yaml
from pipeline.suggest.secrets import secrets
from pipeline.suggest.survey import Survey

_MOST_ENTRIES, _MOST_DOUBTS = 500, 12
_ONLY_DEVIATIONS = (
    "this date was written with --only-deviations, so no tolerance in force is widened,"
    " and an array's key rests on fewer leaves; for a full draft, run it with --every-leaf"
)


class DraftRules(NamedTuple):
    text: str
    warnings: list[str]


def suggest(report: Location, wanted: date | None) -> DraftRules:
    """Drafts rules to lay over those of one date. None is the newest."""
    return read_report(report, lambda snapshot: _draft(snapshot.until(wanted)))


def _draft(snapshot: Snapshot) -> DraftRules:
    run = snapshot.runs[-1]
    manifest = run.require_whole()
    with masked_tables(snapshot, snapshot.secrets) as db:
        survey = Survey(db, manifest)
        entries = _entries(survey) if survey.sampled else []
        entries += secrets(survey)
    warnings = list(_warnings(survey))
    heading = (
        f"A draft to lay over the rules of {run.run_date}, from {counted(survey.fleet, 'device')}"
        f" with {counted(survey.deviations, 'deviation')}. Read it, and try it with"
        " twindiff run --dry-run."
    )
    notes = [heading] if entries else []
    if survey.only_deviations:
        notes.append(f"{_ONLY_DEVIATIONS.capitalize()}.")
    if any("key" in entry.members and not entry.doubt for entry in entries):
        notes.append("Run with it and suggest again, for the values in the arrays that it names.")
    return DraftRules(as_yaml(notes, entries), warnings)


def _entries(survey: Survey) -> list[Proposal]:
    demands = Demands(survey)
    arrays = list(namings(survey, demands))
    # By position, the values in such an array were compared with the wrong partners.
    renamed = {array.value for array in arrays if not array.doubt}
    families = (one for one in survey.groups() if renamed.isdisjoint(ancestors(one.pattern)))
    found = [entry for family in families for entry in entries_for(family, survey, demands)]
    written = (as_written(entry, survey, demands) for entry in with_counts(found, survey))
    entries = sorted([*arrays, *filter(None, written)], key=lambda one: -one.removes)
    sure = [entry for entry in entries if not entry.doubt][:_MOST_ENTRIES]
    doubtful = [entry for entry in entries if entry.doubt][:_MOST_DOUBTS]
    return [*sure, *doubtful, *extras(survey, demands, sure)]


def _warnings(survey: Survey) -> Iterator[str]:
    if survey.fleet < FEWEST_DEVICES:
        yield f"it takes {FEWEST_DEVICES} devices or more to tell noise from drift"
    if survey.only_deviations:
        yield _ONLY_DEVIATIONS
