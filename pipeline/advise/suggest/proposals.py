"""An entry of a draft, and a draft as the text of a rules file.

Tries a draft's entries on every row of the date, with the engine's own checks.

So the counts hold under overrides and waivers, and an entry that does harm is found out, also on
devices that the sample lacks.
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

from pipeline.advise.suggest.survey import Flags, Group, Records, Survey, as_records
from pipeline.engine.arrays import encode_arrow
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.frames import TYPE, by_rule
from pipeline.engine.judge.checking import check_values
from pipeline.engine.judge.expectations import status_under_conditions
from pipeline.engine.judge.rows import STATUS_BY_TYPES
from pipeline.rules.book import Rulebook, load_rules
from pipeline.rules.ruleset import Ruleset
from pipeline.support.formatting import counted, spelled, yaml_scalar
from pipeline.support.sql import list_literal
from pipeline.syntax.patterns import specificity

Members = Mapping[str, object]

NEEDS_TWO_DATES = "it takes two dates to tell this from a fault; suggest again after the next run"

_ORDER = (
    *("arrays", "json_strings", "ignore_fields", "tolerances", "expect", "compare_as"),
    *("numeric_strings", "case_insensitive_fields", "empty_equals_absent"),
    *("allow_unexpected", "forbid_unexpected"),
)
_ALIKE = 1 / 3
"""Two tolerances within this share of one another are as good as one."""
_LONGEST_COMMENT = 2000


@dataclass(frozen=True, eq=False)
class Proposal:
    option: str
    value: str
    """A pattern."""
    evidence: str
    members: Members = field(default_factory=dict)
    """Those beside `field`, if the option lists objects."""
    doubt: str | None = None
    """Why the owner has to decide. Such an entry is written as a comment."""
    removes: int = 0
    group: Group | None = None
    is_exact: bool = False
    regex: str | None = None
    """Stands in for `value`, where that would mean too much."""
    is_quoted: bool = False
    """Whether it needs `numeric_strings` beside it."""
    is_apart: Callable[[Records], Flags] | None = None
    """Finds the rows that it must not hide."""
    chance: float | None = None
    """If it allows any value: how likely one is to be the same on two dates by chance."""

    @classmethod
    def of(
        cls, group: Group, option: str, evidence: str, members: Members, doubt: str | None = None
    ) -> Self:
        return cls(option, group.pattern, evidence, members, doubt, group.deviations, group)

    @property
    def family(self) -> str:
        return self.group.family if self.group else self.value

    @property
    def pattern(self) -> str:
        return self.regex or self.value

    def is_like(self, other: Self) -> bool:
        kinds = [(entry.option, bool(entry.doubt), entry.members.keys()) for entry in (self, other)]
        return kinds[0] == kinds[1] and all(
            mine == another
            or (
                isinstance(mine, Decimal)
                and math.isclose(mine, float(str(another)), rel_tol=_ALIKE)
            )
            for mine, another in zip(self.members.values(), other.members.values(), strict=True)
        )


def first_that_holds(*doubts: tuple[object, str]) -> str | None:
    return next((reason for holds, reason in doubts if holds), None)


def as_regex(pattern: str) -> str:
    """Matches from the start of a path, with a star for one segment."""
    keys = (
        re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", key.replace("~2", "*"))
        if key != "*"
        else "[^/]*"
        for key in pattern.split("/")
    )
    return "^" + "/".join(keys)


def as_rules(entries: Sequence[Proposal]) -> dict[str, list[object]]:
    rules = defaultdict[str, list[object]](list)
    for entry in _with_companions(entries):
        rules[entry.option].append(
            {"field": entry.pattern, **entry.members} if entry.members else entry.pattern
        )
    return rules


def _with_companions(entries: Sequence[Proposal]) -> list[Proposal]:
    listed = {
        entry.pattern for entry in entries if entry.option == "numeric_strings" and not entry.doubt
    }
    evidence = "Its readings are in quotes, and only as numbers can they be near their target."
    quoted = (entry for entry in entries if entry.is_quoted and entry.pattern not in listed)
    return [
        *entries,
        *(
            replace(entry, option="numeric_strings", members={}, evidence=evidence, removes=0)
            for entry in quoted
        ),
    ]


def about(share: float) -> str:
    """A share in a sample, which is good for no more than whole percents."""
    return f"{math.floor(100 * share + 1e-9)}%" if share >= 0.01 else "under 1%"


def as_yaml(notes: Sequence[str], entries: Sequence[Proposal]) -> str:
    entries = _with_companions(entries)
    parts = [[line for note in notes for line in _comment(note, "")]]
    for option in _ORDER:
        if some := [entry for entry in entries if entry.option == option]:
            parts.append(list(_section(option, some)))
    if all(entry.doubt for entry in entries):
        parts.append(["# Remove the next line if you take an entry.", "{}"] if entries else ["{}"])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _section(option: str, entries: list[Proposal]) -> Iterator[str]:
    yield f"# {option}:" if all(entry.doubt for entry in entries) else f"{option}:"
    for entry in sorted(entries, key=lambda one: (bool(one.doubt), -one.removes, one.value)):
        yield from _comment(_reasons(entry), "  ")
        members = (
            f"{k}: {yaml_scalar(v)}" for k, v in {"field": entry.pattern, **entry.members}.items()
        )
        item = f"{{{', '.join(members)}}}" if entry.members else yaml_scalar(entry.pattern)
        yield f"  # - {item}" if entry.doubt else f"  - {item}"


def _reasons(entry: Proposal) -> str:
    removes = f" Removes {'' if entry.is_exact else 'up to '}{counted(entry.removes, 'deviation')}."
    decide = f"Yours to decide, as {entry.doubt}. " if entry.doubt else ""
    return f"{decide}{entry.evidence}{removes if entry.removes else ''}"


def _comment(text: str, indent: str) -> list[str]:
    """Text from devices cannot end a comment, as its line breaks are spelled out."""
    lines = textwrap.wrap(
        spelled(text, _LONGEST_COMMENT), 94, break_long_words=False, break_on_hyphens=False
    )
    return [f"{indent}# {line}" for line in lines]


_ROWS_AT_ONCE = 1 << 16
_STEPS = (
    ("numeric_strings", "case_insensitive_fields", "compare_as"),
    ("empty_equals_absent",),
    ("tolerances", "expect", "ignore_fields"),
)
"""A path has at most one entry of each step, which is tried on top of the steps before."""
_PASSES, _PASSED = pl.col("passes"), pl.col("status") == "in_tolerance"


def judged(rows: pl.DataFrame, book: Rulebook, run_date: date = date.min) -> pl.DataFrame:
    """Returns whether each row `passes` or `is_refused` under some rules, and their `allowance`."""
    labels = rows["labels"] if book.rules.overrides else rows["labels"].clear(len(rows))
    profile, distinct = encode_arrow(labels.fill_null("{}").to_arrow())
    each = (tuple(json.loads(text).items()) for text in distinct.to_pylist())
    batch = BatchRules.of_overrides(book, map(book.overrides_for, each))
    path, paths = encode_arrow(rows["path"].to_arrow())
    places = pl.DataFrame({"path": path})
    rule_id, rules = batch.answers(Ruleset.rule, batch.of_pair.take(profile), places, paths)
    types = pl.col("target_type", "observed_type").cast(TYPE)
    frame = rows.select(types, "^.*_value$", rule_id=rule_id).with_row_index("pair")
    status = pl.coalesce(status_under_conditions(frame, rules), STATUS_BY_TYPES)
    checked = check_values(frame.with_columns(status=status), rules, run_date)
    return checked.frame.select(
        passes=_PASSED | pl.Series(by_rule((rule.ignored for rule in rules), frame)),
        is_refused=pl.col("pair").is_in(list(checked.faults)),
        allowance="allowed",
    )


def tried(entries: Sequence[Proposal], survey: Survey) -> list[Proposal]:
    """Gives the active entries their counts, or a doubt. Leaves out those that remove nothing."""
    steps = [
        [entry for entry in entries if entry.option in step and not entry.doubt] for step in _STEPS
    ]
    files = [survey.options, *map(as_rules, steps)]
    in_force, *books = (Rulebook(load_rules(files[: n + 1], None)) for n in range(len(files)))
    tallies = {entry: Counter[str]() for step in steps for entry in step}
    of_overrides = [entry.field for policy in survey.policies[1:] for entry in policy.tolerances]
    for rows in _rows_of(list(tallies), survey):
        # A record's own options, and secrets, are not in the report. Such rows come out otherwise.
        is_known = (_PASSES == _PASSED) & pl.col("allowance").eq_missing(pl.col("allowed"))
        rows = rows.with_columns(judged(rows, in_force)).with_columns(is_known=is_known)
        for step, book in filter(lambda both: both[0], zip(steps, books, strict=True)):
            rows = rows.with_columns(has_gone=_PASSES & pl.col("is_known"))
            rows = rows.with_columns(judged(rows, book, survey.run_date))
            for entry, own in _rows_of_each(step, rows, of_overrides):
                tallies[entry].update(_tally(entry, own))
    read = {entry.family for entry in steps[0]}
    found = (
        _with_outcome(entry, tallies[entry], survey, read) if entry in tallies else entry
        for entry in entries
    )
    return [entry for entry in found if entry.removes]


def _rows_of(entries: Sequence[Proposal], survey: Survey) -> Iterator[pl.DataFrame]:
    moving = [entry for entry in entries if entry.chance is not None]
    wanted = (
        f"family IN {list_literal(entry.family for entry in some)}" for some in (entries, moving)
    )
    batches = survey.db.sql(survey.rows_query(*wanted)).to_arrow_reader(_ROWS_AT_ONCE)
    return (survey.described(pl.DataFrame(batch)) for batch in batches if len(batch))


def _rows_of_each(
    entries: Sequence[Proposal], rows: pl.DataFrame, of_overrides: list[str]
) -> Iterator[tuple[Proposal, Records]]:
    """Yields each entry that has any of the rows, with those."""
    numbers = {entry.value: number for number, entry in enumerate(entries)}
    entry = pl.col("pattern", "family").replace_strict(numbers, default=None)
    rows = rows.with_columns(entry=pl.coalesce(entry)).drop_nulls("entry").sort("entry")
    ranks = {rule: _rank(rule) for rule in rows["rule"].drop_nulls().unique()}
    rows = rows.with_columns(
        passed=_PASSED,
        stood_still=~pl.col("has_moved"),
        is_overridden=pl.col("rule").is_in(of_overrides),
        rank=pl.col("rule").replace_strict(ranks, default=-1, return_dtype=pl.Int64),
    )
    found, starts = np.unique(rows["entry"], return_index=True)
    slices = np.split(as_records(rows), starts[1:])
    return zip((entries[number] for number in found), slices, strict=False)


def _rank(pattern: str) -> int:
    """Returns a pattern's specificity as one number."""
    segments, ends_in_a_key = specificity(pattern)
    return 2 * segments + ends_in_a_key


def _tally(entry: Proposal, rows: Records) -> dict[str, int]:
    is_known, passes, passed = rows["is_known"], rows["passes"], rows["passed"]
    # A record's own tolerance wins if its pattern is as good.
    applies = is_known | (rows["rank"] < _rank(entry.pattern)) | (entry.option != "tolerances")
    may_go = rows["deviates"] & ~rows["has_gone"] & applies
    # The other options can only make more values agree.
    may_break = entry.option in ("tolerances", "expect", "compare_as")
    is_hidden = may_go & passes
    counts = {
        "goes": may_go & (passes | ~is_known),
        "unsure": may_go & (~is_known | rows["own_rules"]),
        "comes": (passed & ~passes & applies & may_break) | rows["is_refused"],
        "passed": passed,
        "guarded": rows["is_guarded"],
        "apart": is_hidden & (entry.is_apart(rows) if entry.is_apart else False),
        "stuck": is_hidden & rows["stood_still"] & (entry.chance is not None),
        "overridden": is_hidden & rows["is_overridden"],
    }
    return {name: int(np.count_nonzero(count)) for name, count in counts.items()}


def _with_outcome(entry: Proposal, tally: Counter[str], survey: Survey, read: set[str]) -> Proposal:
    """`read` has the families whose values an entry of the first step reads in a new way."""
    has_allowances = (
        survey.has_own_rules
        or any(vars(policy)["default_tolerance_ratio"] for policy in survey.policies)
        or survey.tolerated.matching(entry.value)
    )
    is_expectation = entry.option == "expect"
    replaces_a_check = is_expectation or (entry.option == "tolerances" and has_allowances)
    has_unseen_rows = bool(entry.group and tally["passed"] < entry.group.passing)
    by_chance = (entry.chance or 0) * tally["goes"]
    stood_still = tally["stuck"] > by_chance + 4 * math.sqrt(by_chance)
    doubt = first_that_holds(
        (tally["guarded"], "it reaches a field that is critical or has an expectation"),
        (tally["comes"], f"it would make {counted(tally['comes'], 'new deviation')}"),
        (tally["apart"], f"it would hide {counted(tally['apart'], 'deviation')} unlike the rest"),
        (tally["overridden"], "it would beat the tolerance of an override"),
        (stood_still, f"{counted(tally['stuck'], 'value')} stood still"),
        (is_expectation and survey.has_own_rules, "it would set aside the records' own options"),
        (replaces_a_check and has_unseen_rows, "it may break rows that the report left out"),
    )
    needs_another = entry.is_quoted or (entry.option in _STEPS[-1] and entry.family in read)
    is_exact = not (tally["unsure"] or needs_another)
    return replace(entry, doubt=doubt, removes=tally["goes"], is_exact=is_exact)
