"""Puts a draft together: arrays first, then the values outside them, and extras."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import polars as pl

from pipeline.base.errors import UsageError
from pipeline.base.figures import counted
from pipeline.base.patterns import LONGEST_PATTERN, PatternSet
from pipeline.base.pointers import ancestors
from pipeline.base.storage import Location
from pipeline.base.tables import LEAVES
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.report.connection import last_date
from pipeline.report.database import Database, explaining_failures, run_rows
from pipeline.rules.values import FILE_ENTRIES
from pipeline.suggest.arrays import namings
from pipeline.suggest.extras import closing_opened_strings, extras
from pipeline.suggest.groups import A_THIRD, FEWEST_DEVICES, Group
from pipeline.suggest.peer_arrays import peer_namings
from pipeline.suggest.proposals import Proposal, as_regex, as_yaml
from pipeline.suggest.spellings import spellings, with_spellings
from pipeline.suggest.survey import Survey
from pipeline.suggest.trial import tried
from pipeline.suggest.values import by_values, with_value_facts

_MOST_ENTRIES, _MOST_DOUBTS = 500, 12
_ROWS_OF_A_MEMBER = 40
"""With fewer in the sample, one path of a family cannot be judged by itself."""
_ONLY_DEVIATIONS = (
    "this date was written with --only-deviations, so no tolerance in force is widened,"
    " and an array's key may rest on fewer leaves; for a full draft, run it with --every-leaf"
)


class DraftRules(NamedTuple):
    text: str
    warnings: list[str]


def suggest(report: Location, wanted: date | None) -> DraftRules:
    """Drafts rules to lay over those of one date. None is the newest."""
    return read_report(report, lambda snapshot: _draft(snapshot.until(wanted)))


def _draft(snapshot: Snapshot) -> DraftRules:
    run = snapshot.runs[-1]
    with last_date(snapshot) as db:
        survey = Survey(db, run.require_whole(), run.run_date, _earlier_leaves(db, snapshot))
        entries = list(_loadable(_entries(survey), survey)) if survey.sampled else []
    deviations = counted(int(survey.paths["deviations"].sum()), "deviation")
    against = f", set against {snapshot.runs[-2].run_date}" if survey.has_two_dates else ""
    heading = (
        f"A draft to lay over the rules of {run.run_date}, from {counted(survey.fleet, 'device')}"
        f" with {deviations}{against}. It adds to those rules, so keep it in a file of its"
        " own. Read it, and try it with twindiff run --dry-run."
    )
    notes, warnings = [heading], []
    if not entries:
        reason = f"nothing to propose for {run.run_date}, as {_why_nothing(survey)}"
        notes, warnings = [f"There is {reason}."], [f"there is {reason}"]
    elif all(entry.doubt for entry in entries):
        first = entries[0]
        warnings.append(f"every entry is commented out; that for {first.value} as {first.doubt}")
    if survey.only_deviations:
        warnings.append(_ONLY_DEVIATIONS)
        notes.append(f"{_ONLY_DEVIATIONS.capitalize()}.")
    if any(entry.option in ("arrays", "json_strings") and not entry.doubt for entry in entries):
        notes.append("Run with it and suggest again, for the values in what it names or opens.")
    return DraftRules(as_yaml(notes, entries), warnings)


def _why_nothing(survey: Survey) -> str:
    deviating = survey.paths.filter(pl.col("deviations") > 0)
    guarded = list(filter(survey.is_guarded, deviating["path"]))
    open_to_rules = deviating.filter(~pl.col("path").is_in(guarded))
    most = open_to_rules.select(pl.col("deviations").max()).item()
    if not survey.fleet:
        is_new = survey.manifest.peers and not survey.has_two_dates
        return "no device was compared" + ("; small groups need a second date" if is_new else "")
    if deviating.is_empty():
        return "no device deviates"
    if open_to_rules.is_empty():
        return "every deviation is at a path that is critical or has an expectation"
    if survey.fleet < FEWEST_DEVICES:
        return (
            f"it takes {FEWEST_DEVICES} devices or more to tell noise from drift,"
            f" and this date compared {survey.fleet}"
        )
    if most < FEWEST_DEVICES or most < A_THIRD * survey.fleet:
        return (
            f"the deviations look like faults: no path deviates on more than {most:,} of the"
            f" {survey.fleet:,} devices"
        )
    if survey.rows.filter("deviates")["is_masked"].all():
        return "the values that deviate are secret, and the report does not hold them"
    if not survey.has_two_dates:
        return "nothing looks like noise on one date; suggest again after the next run"
    return "the values that deviate behave like no noise, counter or other spelling"


def _earlier_leaves(db: Database, snapshot: Snapshot) -> str | None:
    """A damaged date is as none."""
    for run in snapshot.runs[-2:-1]:
        with suppress(UsageError), explaining_failures(db, snapshot):
            run.require_whole()
            rows = run_rows(run, LEAVES)
            db.execute(f"SELECT max(hash(doc_id, path, observed_type, observed_value)) {rows}")
            return rows
    return None


def _entries(survey: Survey) -> list[Proposal]:
    peers = survey.manifest.peers
    arrays = list(peer_namings(survey, peers.by) if peers else namings(survey))
    # By position, the values in such an array were compared with the wrong partners.
    renamed = {array.value for array in arrays if not array.doubt}
    found = (_with_its_pattern(entry, survey) for entry in _for_values(survey, renamed))
    to_try = _largest(_loadable(found, survey), _MOST_ENTRIES)
    entries = [*arrays, *tried(to_try, survey)]
    entries += _largest(_loadable(extras(survey, entries), survey), _MOST_ENTRIES)
    active = [entry for entry in entries if not entry.doubt]
    doubtful = _largest((entry for entry in entries if entry.doubt), _MOST_DOUBTS)
    return [*active, *doubtful, *closing_opened_strings(survey, active)]


def _loadable(entries: Iterable[Proposal], survey: Survey) -> Iterator[Proposal]:
    """Leaves out what would exceed the limits on a pattern, or on a list with those in force."""
    in_force = json.loads(bytes(survey.manifest.rules))
    sizes = Counter(
        {name: len(value) for name, value in in_force.items() if isinstance(value, list)}
    )
    for entry in entries:
        if len(entry.pattern) <= LONGEST_PATTERN and sizes[entry.option] < FILE_ENTRIES:
            sizes[entry.option] += 1
            yield entry


def _largest(entries: Iterable[Proposal], count: int) -> list[Proposal]:
    return sorted(entries, key=lambda entry: (bool(entry.doubt), -entry.removes))[:count]


def _for_values(survey: Survey, renamed: set[str]) -> Iterator[Proposal]:
    """Yields entries for all paths of a family or, where they need different ones, for each."""
    rows = survey.rows.filter(pl.col("deviates").any().over("family"))
    rows = with_value_facts(with_spellings(rows))
    is_a_member = (pl.len().over("pattern") >= _ROWS_OF_A_MEMBER) & ~pl.col("is_guarded")
    of_members = rows.filter(is_a_member, pl.col("pattern") != pl.col("family"))
    members = defaultdict[str, list[Group]](list)
    for member in survey.groups(of_members, "pattern"):
        members[member.family].append(member)
    for family in survey.groups(rows, "family"):
        if renamed.isdisjoint(ancestors(family.pattern)):
            yield from _for_a_family(family, members[family.pattern], survey)


def _for_a_family(family: Group, members: list[Group], survey: Survey) -> list[Proposal]:
    each = [_for_a_group(member, survey) for member in members]
    if not family.rows["is_guarded"].any():
        whole = _for_a_group(family, survey)
        if all(len(own) == len(whole) and all(map(Proposal.is_like, own, whole)) for own in each):
            return whole
    return [entry for own in each for entry in own]


def _for_a_group(group: Group, survey: Survey) -> list[Proposal]:
    spelled = dict(spellings(group, survey))
    if quieted := [rows for proposal, rows in spelled.items() if not proposal.doubt]:
        group = replace(group, rows=group.rows[~np.any(quieted, axis=0)])
    entry = by_values(group, survey)
    if not entry:
        return list(spelled)
    return [entry] if entry.option == "ignore_fields" and not entry.doubt else [*spelled, entry]


def _with_its_pattern(entry: Proposal, survey: Survey) -> Proposal:
    """Gives an entry a pattern that matches its own paths alone, or a doubt if there is none."""
    is_expectation, start = entry.option == "expect", entry.value.partition("/*")[0]
    if start == entry.value and not is_expectation:
        return entry
    later = survey.families[bisect_left(survey.families, start) :]
    alike = takewhile(lambda family: family.startswith(start), later)
    others = [family for family in alike if family != entry.family]

    def reaches_others(pattern: str) -> bool:
        patterns = PatternSet([pattern])
        # An expectation also acts on what lies in a container that it matches.
        below = map(patterns.matching_above, others if is_expectation else ())
        return any(map(patterns.matching, [*others, *survey.guards.patterns])) or any(below)

    # Under `expect` a plain path would be demanded of every device, and `/*` matches all below.
    is_demanded = start == entry.value and entry.group and entry.group.total != survey.fleet
    if is_demanded or (entry.value.endswith("/*") and reaches_others(entry.value)):
        entry = replace(entry, regex=f"{as_regex(entry.value)}$")
    if not entry.doubt and reaches_others(entry.pattern):
        return replace(entry, doubt="its pattern also matches paths of another kind")
    return entry
