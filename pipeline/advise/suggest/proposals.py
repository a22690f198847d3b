"""A proposed entry of the rules: how it is tried on the report, and how it is written as YAML.

The trial runs the engine's own checks on every row of the date. So the counts hold under overrides
and waivers, and a harmful entry is found out, even on devices outside the sample.
"""

import json
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from typing import Self

import numpy as np
import polars as pl

from pipeline.advise.suggest.survey import Flags, PathGroup, Records, Survey, as_records
from pipeline.engine.arrays import encode_arrow
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.frames import TYPE, flag_by_rule
from pipeline.engine.judge.checking import check_values
from pipeline.engine.judge.expectations import status_under_conditions
from pipeline.engine.judge.rows import STATUS_BY_TYPES
from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.ruleset import Ruleset
from pipeline.support.formatting import format_count, format_text, yaml_scalar
from pipeline.support.sql import list_literal
from pipeline.syntax.patterns import specificity

_Members = Mapping[str, object]

NEEDS_TWO_DATES = "it takes two dates to tell this from a fault; suggest again after the next run"

_OPTION_ORDER = (
    *("arrays", "json_strings", "ignore_fields", "tolerances", "expect", "compare_as"),
    *("numeric_strings", "case_insensitive_fields", "empty_equals_absent"),
    *("allow_unexpected", "forbid_unexpected"),
)
_SIMILAR_RATIO = 1 / 3  # Two tolerances within this share of one another are as good as one.
_MAX_COMMENT_LENGTH = 2000


@dataclass(frozen=True, eq=False)
class Proposal:
    option: str
    paths: str  # The paths that the entry is for, as a pattern.
    evidence: str
    members: _Members = field(default_factory=dict)
    """The entry's members other than `field`, if the option is a list of objects."""
    doubt: str | None = None
    """Why the owner has to decide. An entry with a doubt is written commented out."""
    removes: int = 0
    group: PathGroup | None = None
    is_exact: bool = False
    regex: str | None = None
    """Replaces `paths` where the plain pattern would match or demand too much."""
    is_quoted: bool = False
    """Whether the values are in quotes, so that the entry needs `numeric_strings` too."""
    is_outlier: Callable[[Records], Flags] | None = None
    """Finds the rows that the entry must not hide."""
    chance: float | None = None
    """If the entry allows any value: the probability that a value repeats by chance next date."""

    @classmethod
    def of(
        cls, group: PathGroup, option: str, evidence: str, members: _Members, doubt: str | None
    ) -> Self:
        return cls(option, group.pattern, evidence, members, doubt, group.deviations, group)

    @property
    def family(self) -> str:
        return self.group.family if self.group else self.paths

    @property
    def pattern(self) -> str:
        return self.regex or self.paths

    def is_similar(self, other: Self) -> bool:
        kinds = [(entry.option, bool(entry.doubt), entry.members.keys()) for entry in (self, other)]
        return kinds[0] == kinds[1] and all(
            mine == another
            or (
                isinstance(mine, Decimal)
                and math.isclose(mine, float(str(another)), rel_tol=_SIMILAR_RATIO)
            )
            for mine, another in zip(self.members.values(), other.members.values(), strict=True)
        )


def first_doubt(*doubts: tuple[object, str]) -> str | None:
    return next((reason for holds, reason in doubts if holds), None)


def as_regex(pattern: str) -> str:
    """Turns a pattern into a regex that is anchored at the start. A star matches one segment."""
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", pattern).split("/")
    return "^" + "/".join("[^/]*" if key == r"\*" else key.replace("~2", r"\*") for key in escaped)


def _as_rules(entries: Sequence[Proposal]) -> dict[str, list[object]]:
    rules = defaultdict[str, list[object]](list)
    for entry in _add_numeric_strings(entries):
        item = {"field": entry.pattern, **entry.members} if entry.members else entry.pattern
        rules[entry.option].append(item)
    return rules


def _add_numeric_strings(entries: Sequence[Proposal]) -> list[Proposal]:
    listed = {
        entry.pattern for entry in entries if entry.option == "numeric_strings" and not entry.doubt
    }
    evidence = "Its readings are in quotes, and only as numbers can they be near their target."
    quoted = (entry for entry in entries if entry.is_quoted and entry.pattern not in listed)
    added = (
        replace(entry, option="numeric_strings", members={}, evidence=evidence, removes=0)
        for entry in quoted
    )
    return [*entries, *added]


def percent(share: float) -> str:
    """Formats a share of a sample in whole percents, as a sample is no more exact than that."""
    return f"{math.floor(100 * share + 1e-9)}%" if share >= 0.01 else "under 1%"


_BATCH_ROWS = 1 << 16
_ROUNDS = (
    ("numeric_strings", "case_insensitive_fields", "compare_as"),
    ("empty_equals_absent",),
    ("tolerances", "expect", "ignore_fields"),
)
"""The options, in the rounds in which they are tried. A path has at most one entry in each round,
which is tried on top of the rounds before."""
_SIGMAS = 4  # A count that is this many standard deviations above its mean is not chance.
_PASSES, _PASSED = pl.col("passes"), pl.col("status") == "in_tolerance"


def judge_rows(rows: pl.DataFrame, book: Rulebook, run_date: date = date.min) -> pl.DataFrame:
    """Judges rows under some rules. Returns the columns `passes`, `is_refused` and `allowance`."""
    labels = rows["labels"] if book.rules.overrides else rows["labels"].clear(len(rows))
    profile, distinct = encode_arrow(labels.fill_null("{}").to_arrow())
    label_sets = (tuple(json.loads(text).items()) for text in distinct.to_pylist())
    batch = BatchRules.from_overrides(book, map(book.overrides_for, label_sets))
    path, paths = encode_arrow(rows["path"].to_arrow())
    places = pl.DataFrame({"path": path})
    rule_id, rules = batch.look_up(Ruleset.rule, batch.of_pair.take(profile), places, paths)
    types = pl.col("target_type", "observed_type").cast(TYPE)
    frame = rows.select(types, "^.*_value$", rule_id=rule_id).with_row_index("pair")
    status = pl.coalesce(status_under_conditions(frame, rules), STATUS_BY_TYPES)
    checked = check_values(frame.with_columns(status=status), rules, run_date)
    return checked.frame.select(
        passes=_PASSED | pl.Series(flag_by_rule((rule.ignored for rule in rules), frame)),
        is_refused=pl.col("pair").is_in(list(checked.errors)),
        allowance="allowed",
    )


def try_proposals(entries: Sequence[Proposal], survey: Survey) -> list[Proposal]:
    """Gives each active entry its count, and maybe a doubt. Drops entries that remove nothing."""
    active = [entry for entry in entries if not entry.doubt]
    rounds = [[entry for entry in active if entry.option in options] for options in _ROUNDS]
    files = [survey.options, *map(_as_rules, rounds)]
    in_force, *books = (Rulebook(load_rules(files[: n + 1], None)) for n in range(len(files)))
    tallies = {entry: Counter[str]() for round_ in rounds for entry in round_}
    override_fields = [entry.field for policy in survey.policies[1:] for entry in policy.tolerances]
    for rows in _read_rows(list(tallies), survey):
        # The report lacks secrets and a record's own options, so not every verdict is reproduced.
        reproduced = (_PASSES == _PASSED) & pl.col("allowance").eq_missing(pl.col("allowed"))
        rows = rows.with_columns(judge_rows(rows, in_force)).with_columns(reproduced=reproduced)
        for round_, book in filter(lambda pair: pair[0], zip(rounds, books, strict=True)):
            rows = rows.with_columns(is_removed=_PASSES & pl.col("reproduced"))
            rows = rows.with_columns(judge_rows(rows, book, survey.run_date))
            for entry, own in _split_by_entry(round_, rows, override_fields):
                tallies[entry].update(_count_effects(entry, own))
    respelled = {entry.family for entry in rounds[0]}
    found = (
        _apply_outcome(entry, tallies[entry], survey, respelled) if entry in tallies else entry
        for entry in entries
    )
    return [entry for entry in found if entry.removes]


def _read_rows(entries: Sequence[Proposal], survey: Survey) -> Iterator[pl.DataFrame]:
    moving = [entry for entry in entries if entry.chance is not None]
    families = (list_literal(entry.family for entry in listed) for listed in (entries, moving))
    wanted = (f"family IN {literal}" for literal in families)
    batches = survey.db.sql(survey.rows_query(*wanted)).to_arrow_reader(_BATCH_ROWS)
    return (survey.add_distances(pl.DataFrame(batch)) for batch in batches if len(batch))


def _split_by_entry(
    entries: Sequence[Proposal], rows: pl.DataFrame, override_fields: list[str]
) -> Iterator[tuple[Proposal, Records]]:
    """Splits the rows by entry. Yields each entry that has rows, with its rows."""
    numbers = {entry.paths: number for number, entry in enumerate(entries)}
    entry = pl.col("pattern", "family").replace_strict(numbers, default=None)
    rows = rows.with_columns(entry=pl.coalesce(entry)).drop_nulls("entry").sort("entry")
    ranks = {rule: _rank(rule) for rule in rows["rule"].drop_nulls().unique()}
    rows = rows.with_columns(
        passed=_PASSED,
        stood_still=~pl.col("has_moved"),
        is_overridden=pl.col("rule").is_in(override_fields),
        rank=pl.col("rule").replace_strict(ranks, default=-1, return_dtype=pl.Int64),
    )
    found, starts = np.unique(rows["entry"], return_index=True)
    slices = np.split(as_records(rows), starts[1:])
    return zip((entries[number] for number in found), slices, strict=False)


def _rank(pattern: str) -> int:
    """Returns a pattern's specificity as one number."""
    segments, ends_in_a_key = specificity(pattern)
    return 2 * segments + ends_in_a_key


def _count_effects(entry: Proposal, rows: Records) -> dict[str, int]:
    reproduced, passes, passed = rows["reproduced"], rows["passes"], rows["passed"]
    # A record's own tolerance wins over the entry if its pattern is at least as specific.
    applies = reproduced | (rows["rank"] < _rank(entry.pattern)) | (entry.option != "tolerances")
    removable = rows["deviates"] & ~rows["is_removed"] & applies
    # The other options can only make more values agree.
    may_break = entry.option in ("tolerances", "expect", "compare_as")
    is_hidden = removable & passes
    counts = {
        "removed": removable & (passes | ~reproduced),
        "unsure": removable & (~reproduced | rows["own_rules"]),
        "added": (passed & ~passes & applies & may_break) | rows["is_refused"],
        "passed": passed,
        "guarded": rows["is_guarded"],
        "odd": is_hidden & (entry.is_outlier(rows) if entry.is_outlier else False),
        "unchanged": is_hidden & rows["stood_still"] & (entry.chance is not None),
        "overridden": is_hidden & rows["is_overridden"],
    }
    return {name: int(np.count_nonzero(count)) for name, count in counts.items()}


def _apply_outcome(
    entry: Proposal, tally: Counter[str], survey: Survey, respelled: set[str]
) -> Proposal:
    """Adds the trial's result. `respelled` has the families with an entry in the first round."""
    has_allowances = (
        survey.has_own_rules
        or any(vars(policy)["default_tolerance_ratio"] for policy in survey.policies)
        or survey.with_tolerance.matching(entry.paths)
    )
    is_expectation = entry.option == "expect"
    replaces_a_check = is_expectation or (entry.option == "tolerances" and has_allowances)
    has_unseen_rows = bool(entry.group and tally["passed"] < entry.group.passing)
    by_chance = (entry.chance or 0) * tally["removed"]
    stood_still = tally["unchanged"] > by_chance + _SIGMAS * math.sqrt(by_chance)
    doubt = first_doubt(
        (tally["guarded"], "it reaches a field that is critical or has an expectation"),
        (tally["added"], f"it would make {format_count(tally['added'], 'new deviation')}"),
        (tally["odd"], f"it would hide {format_count(tally['odd'], 'deviation')} unlike the rest"),
        (tally["overridden"], "it would beat the tolerance of an override"),
        (stood_still, f"{format_count(tally['unchanged'], 'value')} stood still"),
        (is_expectation and survey.has_own_rules, "it would set aside the records' own options"),
        (replaces_a_check and has_unseen_rows, "it may break rows that the report left out"),
    )
    needs_another = entry.is_quoted or (entry.option in _ROUNDS[-1] and entry.family in respelled)
    is_exact = not (tally["unsure"] or needs_another)
    return replace(entry, doubt=doubt, removes=tally["removed"], is_exact=is_exact)


def as_yaml(notes: Sequence[str], entries: Sequence[Proposal]) -> str:
    entries = _add_numeric_strings(entries)
    parts = [[line for note in notes for line in _format_comment(note, "")]]
    for option in _OPTION_ORDER:
        if some := [entry for entry in entries if entry.option == option]:
            parts.append(list(_format_option(option, some)))
    if all(entry.doubt for entry in entries):
        parts.append(["# Remove the next line if you take an entry.", "{}"] if entries else ["{}"])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _format_option(option: str, entries: list[Proposal]) -> Iterator[str]:
    yield f"# {option}:" if all(entry.doubt for entry in entries) else f"{option}:"
    for entry in sorted(entries, key=lambda one: (bool(one.doubt), -one.removes, one.paths)):
        yield from _format_comment(_format_reasons(entry), "  ")
        settings = {"field": entry.pattern, **entry.members}
        members = (f"{name}: {yaml_scalar(value)}" for name, value in settings.items())
        item = f"{{{', '.join(members)}}}" if entry.members else yaml_scalar(entry.pattern)
        yield f"  # - {item}" if entry.doubt else f"  - {item}"


def _format_reasons(entry: Proposal) -> str:
    removes = (
        f" Removes {'' if entry.is_exact else 'up to '}{format_count(entry.removes, 'deviation')}."
    )
    decide = f"Yours to decide, as {entry.doubt}. " if entry.doubt else ""
    return f"{decide}{entry.evidence}{removes if entry.removes else ''}"


def _format_comment(text: str, indent: str) -> list[str]:
    """Wraps text as YAML comments. Line breaks are escaped, so a device's text cannot end one."""
    text = format_text(text, _MAX_COMMENT_LENGTH)
    lines = textwrap.wrap(text, 94, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]
