"""Puts a draft together: arrays first, then the values outside them, and extras.

Proposes the options under which one value, written in two ways, agrees with itself.

Proposes `allow_unexpected` for the extras that nearly all devices report, one by one.
"""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import polars as pl

from pipeline.advise.suggest.arrays import namings, peer_namings
from pipeline.advise.suggest.proposals import (
    Proposal,
    about,
    as_regex,
    as_yaml,
    first_that_holds,
    judged,
    tried,
)
from pipeline.advise.suggest.survey import (
    A_FEW,
    A_THIRD,
    ARE_NUMERALS,
    FEWEST_DEVICES,
    Flags,
    Group,
    Survey,
    are_too_few,
)
from pipeline.advise.suggest.values import by_values, with_value_facts
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.query.connection import last_date
from pipeline.query.database import Database, explaining_failures, run_rows
from pipeline.report.tables import LEAVES
from pipeline.rules.book import Rulebook, load_rules
from pipeline.rules.meanings import KINDS
from pipeline.rules.values import FILE_ENTRIES
from pipeline.support.errors import UsageError
from pipeline.support.formatting import counted
from pipeline.support.sql import sql_file
from pipeline.support.storage import Location
from pipeline.syntax.patterns import LONGEST_PATTERN, PatternSet
from pipeline.syntax.pointers import ancestors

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
            checksum = "max(hash(doc_id, path, observed_type, observed_value))"
            db.execute(f"SELECT {checksum} FROM ({rows})")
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


_EMPTIES, _JSON = "empty_equals_absent", "json_strings"
_READINGS = {
    "numeric_strings": "are the target's number, in quotes on one side",
    "case_insensitive_fields": "differ from their target in case alone",
    "text": "differ from their target in white space alone",
    **{kind: f"are their target when read as {kind}" for kind in KINDS if kind != "text"},
    _JSON: "hold their target's JSON. A real difference will show leaf by leaf",
}
"""Of those that quiet as many rows, the first is taken."""
_EVIDENCE = _READINGS | {_EMPTIES: "say nothing, as their target does, but in another way"}


def with_spellings(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds a column for each option or kind, which says whether it would quiet the row."""
    some = rows.filter("deviates", ~ARE_NUMERALS, ~pl.col("is_masked"))
    # These rules treat all paths alike, so one path spares matching thousands.
    some = some.with_columns(path=pl.lit("/value"))
    for name in _EVIDENCE:
        if name == _JSON:
            found = map(_same_json, some["target_value"], some["observed_value"])
            passes = pl.Series(found, dtype=pl.Boolean)
        else:
            rules = (
                {"compare_as": [{"field": "/*", "as": name}]} if name in KINDS else {name: ["/*"]}
            )
            passes = judged(some, Rulebook(load_rules(rules, None)))["passes"]
        rows = rows.with_columns(
            **{name: pl.col("row").is_in(some["row"].filter(passes).implode())}
        )
    commas = pl.col("^.*_value$").str.count_matches(",", literal=True)
    return rows.with_columns(commas=pl.sum_horizontal(commas))


def spellings(group: Group, survey: Survey) -> Iterator[tuple[Proposal, Flags]]:
    """Yields each entry with the rows that it quiets."""
    for name in (max(_READINGS, key=lambda one: np.count_nonzero(group.rows[one])), _EMPTIES):
        if len(rows := group.rows[group.rows[name]]):
            doubt = first_that_holds(
                (group.share(rows) < A_FEW or are_too_few(rows), "only a few devices do so"),
                (name == _JSON and _may_be_too_large(group, survey), "it may exceed max_fields"),
            )
            option, members = ("compare_as", {"as": name}) if name in KINDS else (name, {})
            evidence = f"{about(group.share(rows))} of the values {_EVIDENCE[name]}."
            entry = Proposal.of(group, option, evidence, members, doubt)
            yield replace(entry, is_apart=lambda rows: rows["are_numerals"]), group.rows[name]


def _may_be_too_large(group: Group, survey: Survey) -> bool:
    """A device outside the sample may have twice the leaves of any within it."""
    leaves = np.bincount(group.rows["device"], group.rows["commas"]).max() + 2 * survey.most_rows
    return bool(2 * leaves > survey.policies[0].max_fields)


def _same_json(target: str | None, observed: str | None) -> bool:
    def number(text: str) -> tuple[Decimal]:
        """To Python `true` is 1, but it is not `(1,)`."""
        return (Decimal(text),)

    decode = json.JSONDecoder(parse_int=number, parse_float=number).decode
    with suppress(ValueError, ArithmeticError, RecursionError):
        if target and observed and target.lstrip().startswith(("{", "[")):
            return bool(decode(target) == decode(observed))
    return False


_USUAL_PERCENT = 95
_UNEXPECTED, _FAMILY, _EXTRA = pl.col("unexpected"), pl.col("family"), pl.col("extra")


def extras(survey: Survey, others: Sequence[Proposal]) -> Iterator[Proposal]:
    """`others` are the entries so far, some of which quiet unexpected leaves already."""
    active = [entry for entry in others if not entry.doubt]
    taken = PatternSet(
        entry.pattern for entry in active if entry.option in ("ignore_fields", "expect")
    )
    renamed = {entry.value for entry in active if entry.option == "arrays"}

    def is_spared(path: str) -> bool:
        return bool(taken.matching(path) or survey.is_guarded(path) or survey.closed.covering(path))

    paths = _unexpected_paths(survey)
    fewest = max(-(-_USUAL_PERCENT * survey.fleet // 100), FEWEST_DEVICES)
    wanted = paths.filter(_UNEXPECTED.sum().over("extra") >= fewest)
    spared = list(filter(is_spared, wanted["path"]))
    wanted = wanted.filter(~pl.col("path").is_in(spared).any().over("extra"))
    survey.db.register("extras", wanted["path", "extra"].to_arrow())
    found = survey.db.execute(sql_file("suggest/extras"), {"fewest": fewest, "a_few": A_FEW})
    facts = {row["extra"]: row for row in wanted.unique("extra").iter_rows(named=True)}
    containers = {above for pattern in paths["pattern"] for above in ancestors(pattern)}
    containers.update(above for family in paths["family"].unique() for above in ancestors(family))
    for extra, devices, deviations, has_strays in found.fetchall():
        is_member, family = facts[extra]["is_member"], facts[extra]["family"]
        if not (is_member or renamed.isdisjoint(ancestors(family))):
            continue
        has_a_star = "*" in extra.split("/")
        doubt = first_that_holds(
            (has_strays, "a few devices have a rare value here"),
            (facts[extra]["is_in_targets"], "it is an extra element of the target's array"),
            (extra in containers, "some devices have more below it"),
            (has_a_star and not is_member, "its pattern would also hide a further element"),
        )
        evidence = (
            f"{about(devices / survey.fleet)} of the devices report this, and their target lacks"
            " it. Hides any value at or below it."
        )
        yield Proposal("allow_unexpected", extra, evidence, {}, doubt, deviations)


def _unexpected_paths(survey: Survey) -> pl.DataFrame:
    """Gives each the pattern of its `extra`, which is mostly its own.

    If the targets have sensors, and none has an `rssi`, that is one extra: `/sensors/*/rssi`.
    Where they have no sensors, a star would also hide a further sensor.
    """
    element = _FAMILY.str.extract(r"(?s)^(.*/\*)/")
    is_in_targets = (pl.col("rows") > _UNEXPECTED).any()
    is_member = element.is_not_null() & is_in_targets.over(element) & ~is_in_targets.over("family")
    return survey.paths.with_columns(
        is_member=is_member,
        is_in_targets=pl.col("is_element") & is_in_targets.over("family"),
        extra=pl.when(is_member).then(_FAMILY).otherwise("pattern"),
    ).filter(_UNEXPECTED > 0)


def closing_opened_strings(survey: Survey, entries: Sequence[Proposal]) -> Iterator[Proposal]:
    """Rules that allow any extra member would allow those in a string that the draft opens."""
    if any(policy.scalars().get("allow_unexpected") for policy in survey.policies):
        evidence = "An extra member in this string is a deviation, as it was before it was opened."
        opened = (entry.value for entry in entries if entry.option == "json_strings")
        yield from (Proposal("forbid_unexpected", f"{family}/*", evidence) for family in opened)
