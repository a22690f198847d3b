"""Puts a draft of rules together: arrays first, then the values outside them, then extras.

Two kinds of entry are proposed here: for spellings, where both sides have one value written in two
ways, and for extras, which nearly all devices report and no target has.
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

from pipeline.advise.suggest.arrays import containers_of, propose_keys, propose_peer_keys
from pipeline.advise.suggest.proposals import (
    Proposal,
    as_regex,
    as_yaml,
    first_doubt,
    judge_rows,
    percent,
    try_proposals,
)
from pipeline.advise.suggest.survey import (
    A_FEW,
    A_THIRD,
    BOTH_QUOTED,
    MIN_DEVICES,
    Flags,
    PathGroup,
    Survey,
    has_few_devices,
)
from pipeline.advise.suggest.values import add_noise_columns, propose_for_noise
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.query.connection import open_last_date
from pipeline.query.database import Database, scan_run, translate_errors
from pipeline.report.tables import LEAVES
from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.meanings import VALUE_KINDS
from pipeline.rules.values import MAX_FILE_ENTRIES
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_count
from pipeline.support.sql import sql_file
from pipeline.support.storage import Location
from pipeline.syntax.patterns import MAX_PATTERN_LENGTH, PatternSet
from pipeline.syntax.pointers import ancestors

_MAX_ENTRIES, _MAX_DOUBTS = 500, 12
_MIN_PATH_ROWS = 40  # With fewer sampled rows, one path of a family cannot be judged by itself.
_ONLY_DEVIATIONS_WARNING = (
    "this date was written with --only-deviations, so no tolerance in force is widened,"
    " and an array's key may rest on fewer leaves; for a full draft, run it with --every-leaf"
)


class DraftRules(NamedTuple):
    text: str
    warnings: list[str]


def suggest(report: Location, wanted: date | None) -> DraftRules:
    """Drafts rules to overlay on those of one date. None means the newest date."""
    return read_report(report, lambda snapshot: _draft_rules(snapshot.until(wanted)))


def _draft_rules(snapshot: Snapshot) -> DraftRules:
    run = snapshot.runs[-1]
    with open_last_date(snapshot) as db:
        survey = Survey(db, run.require_intact(), run.run_date, _earlier_leaves_query(db, snapshot))
        entries = _propose_entries(survey) if survey.sample_size else []
    deviations = format_count(int(survey.paths["deviations"].sum()), "deviation")
    against = f", set against {snapshot.runs[-2].run_date}" if survey.has_two_dates else ""
    heading = (
        f"A draft to lay over the rules of {run.run_date}, from"
        f" {format_count(survey.fleet_size, 'device')} with {deviations}{against}. It adds to those"
        " rules, so keep it in a file of its own. Read it, and try it with twindiff run --dry-run."
    )
    notes, warnings = [heading], []
    if not entries:
        reason = f"nothing to propose for {run.run_date}, as {_why_nothing(survey)}"
        notes, warnings = [f"There is {reason}."], [f"there is {reason}"]
    elif all(entry.doubt for entry in entries):
        first = entries[0]
        warnings.append(f"every entry is commented out; that for {first.paths} as {first.doubt}")
    if survey.only_deviations:
        warnings.append(_ONLY_DEVIATIONS_WARNING)
        notes.append(f"{_ONLY_DEVIATIONS_WARNING.capitalize()}.")
    if any(entry.option in ("arrays", "json_strings") and not entry.doubt for entry in entries):
        notes.append("Run with it and suggest again, for the values in what it names or opens.")
    return DraftRules(as_yaml(notes, entries), warnings)


def _why_nothing(survey: Survey) -> str:
    deviating = survey.paths.filter(pl.col("deviations") > 0)
    guarded = list(filter(survey.is_guarded, deviating["path"]))
    unguarded = deviating.filter(~pl.col("path").is_in(guarded))
    max_deviations = unguarded.select(pl.col("deviations").max()).item()
    if not survey.fleet_size:
        is_new = survey.manifest.peers and not survey.has_two_dates
        return "no device was compared" + ("; small groups need a second date" if is_new else "")
    if deviating.is_empty():
        return "no device deviates"
    if unguarded.is_empty():
        return "every deviation is at a path that is critical or has an expectation"
    if survey.fleet_size < MIN_DEVICES:
        return (
            f"it takes {MIN_DEVICES} devices or more to tell noise from drift,"
            f" and this date compared {survey.fleet_size}"
        )
    if max_deviations < MIN_DEVICES or max_deviations < A_THIRD * survey.fleet_size:
        return (
            f"the deviations look like faults: no path deviates on more than {max_deviations:,}"
            f" of the {survey.fleet_size:,} devices"
        )
    if survey.rows.filter("deviates")["is_masked"].all():
        return "the values that deviate are secret, and the report does not hold them"
    if not survey.has_two_dates:
        return "nothing looks like noise on one date; suggest again after the next run"
    return "the values that deviate behave like no noise, counter or other spelling"


def _earlier_leaves_query(db: Database, snapshot: Snapshot) -> str | None:
    """Returns a query for the leaves of the date before, unless that date is absent or damaged."""
    for run in snapshot.runs[-2:-1]:
        with suppress(UsageError), translate_errors(db, snapshot):
            run.require_intact()
            rows = scan_run(run, LEAVES)
            checksum = "max(hash(doc_id, path, observed_type, observed_value))"
            db.execute(f"SELECT {checksum} FROM ({rows})")
            return rows
    return None


def _propose_entries(survey: Survey) -> list[Proposal]:
    peers = survey.manifest.peers
    arrays = list(propose_peer_keys(survey, peers.by) if peers else propose_keys(survey))
    # The values in an array that gets a key were compared by position, with the wrong partners.
    keyed = {array.paths for array in arrays if not array.doubt}
    found = (_narrow_pattern(entry, survey) for entry in _propose_for_values(survey, keyed))
    to_try = _top_entries(_within_limits(found, survey), _MAX_ENTRIES)
    entries = [*arrays, *try_proposals(to_try, survey)]
    entries += _top_entries(_within_limits(_propose_extras(survey, entries), survey), _MAX_ENTRIES)
    active = [entry for entry in entries if not entry.doubt]
    doubtful = _top_entries((entry for entry in entries if entry.doubt), _MAX_DOUBTS)
    entries = [*active, *doubtful, *_forbid_extras_in_json(survey, active)]
    return list(_within_limits(entries, survey))


def _within_limits(entries: Iterable[Proposal], survey: Survey) -> Iterator[Proposal]:
    """Drops the entries whose pattern is too long, or that would make a list in force too long."""
    in_force = json.loads(bytes(survey.manifest.rules))
    sizes = Counter({name: len(one) for name, one in in_force.items() if isinstance(one, list)})
    for entry in entries:
        if len(entry.pattern) <= MAX_PATTERN_LENGTH and sizes[entry.option] < MAX_FILE_ENTRIES:
            sizes[entry.option] += 1
            yield entry


def _top_entries(entries: Iterable[Proposal], count: int) -> list[Proposal]:
    return sorted(entries, key=lambda entry: (bool(entry.doubt), -entry.removes))[:count]


def _propose_for_values(survey: Survey, keyed: set[str]) -> Iterator[Proposal]:
    """Yields entries for each family as a whole, or for its paths if they need different ones."""
    rows = survey.rows.filter(pl.col("deviates").any().over("family"))
    rows = add_noise_columns(_add_spelling_columns(rows))
    is_a_member = (pl.len().over("pattern") >= _MIN_PATH_ROWS) & ~pl.col("is_guarded")
    of_members = rows.filter(is_a_member, pl.col("pattern") != pl.col("family"))
    members = defaultdict[str, list[PathGroup]](list)
    for member in survey.groups(of_members, "pattern"):
        members[member.family].append(member)
    for family in survey.groups(rows, "family"):
        if keyed.isdisjoint(ancestors(family.pattern)):
            yield from _propose_for_family(family, members[family.pattern], survey)


def _propose_for_family(
    family: PathGroup, members: list[PathGroup], survey: Survey
) -> list[Proposal]:
    each = [_propose_for_group(member, survey) for member in members]
    if not family.rows["is_guarded"].any():
        whole, is_similar = _propose_for_group(family, survey), Proposal.is_similar
        if all(len(own) == len(whole) and all(map(is_similar, own, whole)) for own in each):
            return whole
    return [entry for own in each for entry in own]


def _propose_for_group(group: PathGroup, survey: Survey) -> list[Proposal]:
    spellings = dict(_propose_spellings(group, survey))
    if quieted := [rows for proposal, rows in spellings.items() if not proposal.doubt]:
        group = replace(group, rows=group.rows[~np.any(quieted, axis=0)])
    entry = propose_for_noise(group, survey)
    if not entry:
        return list(spellings)
    return [entry] if entry.option == "ignore_fields" and not entry.doubt else [*spellings, entry]


def _narrow_pattern(entry: Proposal, survey: Survey) -> Proposal:
    """Gives an entry a pattern that matches only its own paths, or a doubt if there is none."""
    is_expectation, prefix = entry.option == "expect", entry.paths.partition("/*")[0]
    if prefix == entry.paths and not is_expectation:
        return entry
    later = survey.families[bisect_left(survey.families, prefix) :]
    with_prefix = takewhile(lambda family: family.startswith(prefix), later)
    others = [family for family in with_prefix if family != entry.family]

    def reaches_others(pattern: str) -> bool:
        patterns = PatternSet([pattern])
        # An expectation also acts on what lies in a container that it matches.
        below = map(patterns.matching_above, others if is_expectation else ())
        return any(map(patterns.matching, [*others, *survey.guards.patterns])) or any(below)

    # Under `expect` a plain path would be demanded of every device, and `/*` matches all below.
    is_demanded = prefix == entry.paths and entry.group and entry.group.total != survey.fleet_size
    if is_demanded or (entry.paths.endswith("/*") and reaches_others(entry.paths)):
        entry = replace(entry, regex=f"{as_regex(entry.paths)}$")
    if not entry.doubt and reaches_others(entry.pattern):
        return replace(entry, doubt="its pattern also matches paths of another kind")
    return entry


_EMPTIES, _JSON = "empty_equals_absent", "json_strings"
_SPELLINGS = {
    "numeric_strings": "are the target's number, in quotes on one side",
    "case_insensitive_fields": "differ from their target in case alone",
    "text": "differ from their target in white space alone",
    **{kind: f"are their target when read as {kind}" for kind in VALUE_KINDS if kind != "text"},
    _JSON: "hold their target's JSON. A real difference will show leaf by leaf",
}
"""The options and `compare_as` kinds, with their evidence. Of equally good ones, the first wins."""
_EVIDENCE = _SPELLINGS | {_EMPTIES: "say nothing, as their target does, but in another way"}


def _add_spelling_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds a column for each option or `compare_as` kind: whether it would make the row agree."""
    candidates = rows.filter("deviates", ~BOTH_QUOTED, ~pl.col("is_masked"))
    # These rules treat all paths alike, so one dummy path saves matching thousands.
    candidates = candidates.with_columns(path=pl.lit("/value"))
    for name in _EVIDENCE:
        if name == _JSON:
            found = map(_same_json, candidates["target_value"], candidates["observed_value"])
            passes = pl.Series(found, dtype=pl.Boolean)
        else:
            compare_as = {"compare_as": [{"field": "/*", "as": name}]}
            book = Rulebook(load_rules(compare_as if name in VALUE_KINDS else {name: ["/*"]}, None))
            passes = judge_rows(candidates, book)["passes"]
        agreeing = candidates["row"].filter(passes).implode()
        rows = rows.with_columns(pl.col("row").is_in(agreeing).alias(name))
    commas = pl.col("^.*_value$").str.count_matches(",", literal=True)
    return rows.with_columns(commas=pl.sum_horizontal(commas))


def _propose_spellings(group: PathGroup, survey: Survey) -> Iterator[tuple[Proposal, Flags]]:
    """Yields the entries for a group's spellings, each with the rows that it makes agree."""
    for name in (max(_SPELLINGS, key=lambda one: np.count_nonzero(group.rows[one])), _EMPTIES):
        if len(rows := group.rows[group.rows[name]]):
            doubt = first_doubt(
                (group.share(rows) < A_FEW or has_few_devices(rows), "only a few devices do so"),
                (name == _JSON and _may_be_too_large(group, survey), "it may exceed max_fields"),
            )
            option, members = ("compare_as", {"as": name}) if name in VALUE_KINDS else (name, {})
            evidence = f"{percent(group.share(rows))} of the values {_EVIDENCE[name]}."
            entry = Proposal.of(group, option, evidence, members, doubt)
            yield replace(entry, is_outlier=lambda rows: rows["both_quoted"]), group.rows[name]


def _may_be_too_large(group: PathGroup, survey: Survey) -> bool:
    """Whether parsed strings may exceed `max_fields`, on a device twice as large as any sampled."""
    commas = np.bincount(group.rows["device"], group.rows["commas"]).max()
    return bool(2 * (commas + 2 * survey.max_device_rows) > survey.policies[0].max_fields)


def _same_json(target: str | None, observed: str | None) -> bool:
    def number(text: str) -> tuple[Decimal]:
        """Wraps a number in a tuple, as Python would take `true` for equal to a bare 1."""
        return (Decimal(text),)

    decode = json.JSONDecoder(parse_int=number, parse_float=number).decode
    with suppress(ValueError, ArithmeticError, RecursionError):
        if target and observed and target.lstrip().startswith(("{", "[")):
            return bool(decode(target) == decode(observed))
    return False


_MIN_EXTRA_PERCENT = 95
_UNEXPECTED, _FAMILY = pl.col("unexpected"), pl.col("family")


def _propose_extras(survey: Survey, others: Sequence[Proposal]) -> Iterator[Proposal]:
    """Proposes `allow_unexpected` for each extra that the `others` entries do not quiet yet."""
    active = [entry for entry in others if not entry.doubt]
    covered = PatternSet(one.pattern for one in active if one.option in ("ignore_fields", "expect"))
    keyed = {entry.paths for entry in active if entry.option == "arrays"}

    def is_excluded(path: str) -> bool:
        is_protected = survey.is_guarded(path) or survey.forbidden.covering(path)
        return bool(is_protected or covered.matching(path))

    paths = _unexpected_paths(survey)
    min_devices = max(-(-_MIN_EXTRA_PERCENT * survey.fleet_size // 100), MIN_DEVICES)
    wanted = paths.filter(_UNEXPECTED.sum().over("extra") >= min_devices)
    excluded = list(filter(is_excluded, wanted["path"]))
    wanted = wanted.filter(~pl.col("path").is_in(excluded).any().over("extra"))
    survey.db.register("extras", wanted["path", "extra"].to_arrow())
    parameters = {"min_devices": min_devices, "a_few": A_FEW}
    found = survey.db.execute(sql_file("suggest/extras"), parameters)
    facts = {row["extra"]: row for row in wanted.unique("extra").iter_rows(named=True)}
    containers = containers_of([*paths["pattern"], *paths["family"].unique()])
    for extra, devices, deviations, has_rare_values in found.fetchall():
        is_member, family = facts[extra]["is_member"], facts[extra]["family"]
        if not (is_member or keyed.isdisjoint(ancestors(family))):
            continue
        has_a_star = "*" in extra.split("/")
        doubt = first_doubt(
            (has_rare_values, "a few devices have a rare value here"),
            (facts[extra]["is_in_targets"], "it is an extra element of the target's array"),
            (extra in containers, "some devices have more below it"),
            (has_a_star and not is_member, "its pattern would also hide a further element"),
        )
        evidence = (
            f"{percent(devices / survey.fleet_size)} of the devices report this, and their target"
            " lacks it. Hides any value at or below it."
        )
        yield Proposal("allow_unexpected", extra, evidence, {}, doubt, deviations)


def _unexpected_paths(survey: Survey) -> pl.DataFrame:
    """Returns the unexpected paths, each with the pattern of its `extra`: usually the path itself.

    If the targets have sensors, and none has an `rssi`, that is one extra: `/sensors/*/rssi`.
    If the targets have no sensors, a star would also hide a further sensor.
    """
    element = _FAMILY.str.extract(r"(?s)^(.*/\*)/")
    is_in_targets = (pl.col("rows") > _UNEXPECTED).any()
    is_member = element.is_not_null() & is_in_targets.over(element) & ~is_in_targets.over("family")
    return survey.paths.with_columns(
        is_member=is_member,
        is_in_targets=pl.col("is_element") & is_in_targets.over("family"),
        extra=pl.when(is_member).then(_FAMILY).otherwise("pattern"),
    ).filter(_UNEXPECTED > 0)


def _forbid_extras_in_json(survey: Survey, entries: Sequence[Proposal]) -> Iterator[Proposal]:
    """Forbids extras in the JSON strings that the draft parses, if the rules allow any extra."""
    if any(policy.scalars().get("allow_unexpected") for policy in survey.policies):
        evidence = "An extra member in this string is a deviation, as it was before it was opened."
        opened = (entry.paths for entry in entries if entry.option == "json_strings")
        yield from (Proposal("forbid_unexpected", f"{family}/*", evidence) for family in opened)
