"""Turns the joined rows of the templates into rows for every pair, with their rules and values.

All that follows from types and rules alone is settled first, once for each group of pairs that
share a template and a ruleset.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.engine.arrays import Bools, Ints
from pipeline.engine.batch_rules import NAME_BITS, WRITTEN, BatchRules
from pipeline.engine.explode.documents import ANY_LEAF, NO_VALUE, REORDERED, UNDECIDED
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import (
    MAX_BATCH_ROWS,
    STATUS,
    check_size,
    copy_groups,
    count_by_rule,
    flag_by_rule,
    repeat_for_pairs,
    to_categories,
)
from pipeline.engine.join import IS_JOINED, OBSERVED_IS_LEAF, TARGET_IS_LEAF
from pipeline.engine.judge import expectations
from pipeline.engine.judge.expectations import RequiredPaths
from pipeline.report.tables import SIDES
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, Outcome, ToleranceEntry
from pipeline.rules.ruleset import PathMatches, Rule, Ruleset

_TARGET_TYPE, _OBSERVED_TYPE = pl.col("target_type"), pl.col("observed_type")

STATUS_BY_TYPES = (
    pl.when(_OBSERVED_TYPE.is_null())
    .then(pl.lit("missing_in_observed", STATUS))
    .when(_TARGET_TYPE.is_null())
    .then(pl.lit("unexpected_in_observed", STATUS))
    .when(_TARGET_TYPE != _OBSERVED_TYPE)
    .then(pl.lit("type_mismatch", STATUS))
    .otherwise(pl.lit("in_tolerance", STATUS))
)
# An empty container that meets one with content has no row: the content has rows.
_FILLED_ON_ONE_SIDE = (TARGET_IS_LEAF != OBSERVED_IS_LEAF) & _TARGET_TYPE.eq_missing(_OBSERVED_TYPE)
_IS_COMPARED = IS_JOINED & ~_FILLED_ON_ONE_SIDE
_IS_UNDECIDED = pl.col("target_slot") == UNDECIDED
_HAS_NO_VALUE = pl.col("target_slot").is_in([ANY_LEAF, UNDECIDED])
_IS_REORDERED = pl.col("target_slot") == REORDERED
_KEY = ["template", "path"]


@dataclass(frozen=True)
class _RowsToJudge:
    frame: pl.DataFrame
    """`pair`, `path`, each side's type and value, `rule_id`, `unit`, `is_excused` and `status`.

    The status goes by the types, so leaves of one type are `in_tolerance` until they are checked.
    If any rule has a default, `takes_default` says where it may stand in.
    """
    rules: list[Rule]
    """The rule of each `rule_id`."""
    is_targeted: Bools
    """For each pair: whether anything of its target, or an expectation, is left to judge."""
    effects: list[Effect]


def rows_to_judge(
    joined: pl.DataFrame, required: RequiredPaths | None, table: LongTable, batch_rules: BatchRules
) -> _RowsToJudge:
    group_of_pair, template, ruleset = batch_rules.group_pairs(table.template_of_pair)
    _check_copied_size(joined["template"], template)
    group, rows = copy_groups(joined, "template", template)
    rows = rows.with_columns_seq(group=group, template=template.astype(np.int32).take(group))
    if required:
        rows = expectations.with_required_rows(rows, required, table, template)
    rows, group_sizes = table.with_name_bits(rows), np.bincount(group_of_pair)

    def count_pairs(rows: pl.DataFrame) -> Ints:
        return group_sizes.take(rows["group"].to_numpy())

    ruleset = ruleset.take(rows["group"].to_numpy())
    match, matches = batch_rules.match_patterns(ruleset, rows, table.paths)
    rule_id, rules = batch_rules.look_up_by_match(Ruleset.rule, ruleset, match, matches)
    effects = list(_match_effects(matches, np.bincount(match, count_pairs(rows)), batch_rules.book))
    rows = rows.select_seq(pl.exclude(*NAME_BITS, WRITTEN), rule_id=rule_id)
    rows = rows.filter(~flag_by_rule((rule.ignored for rule in rules), rows))
    rows, rules = expectations.with_fallback_rows(rows, rules)
    effects += _chosen_effects(rules, count_by_rule(rows, rules, count_pairs(rows)))

    has_row, is_target, status = ~_FILLED_ON_ONE_SIDE, TARGET_IS_LEAF, STATUS_BY_TYPES
    if has_conditions := any(rule.condition for rule in rules):
        has_row = _IS_COMPARED
    if has_special_slots := (rows["target_slot"].to_numpy() < NO_VALUE).any():
        has_row, is_target = _has_row_under_peers(has_row, rules, rows), is_target & ~_IS_UNDECIDED
    if has_conditions:
        has_row |= pl.Series(flag_by_rule((rule.is_required for rule in rules), rows))
        needs_no_target = flag_by_rule(((rule.otherwise or rule).condition for rule in rules), rows)
        is_target |= has_row & pl.Series(needs_no_target)
        status = pl.coalesce(expectations.status_under_conditions(rows, rules), status)
    if has_special_slots:
        status = pl.when(_IS_REORDERED).then(pl.lit("out_of_tolerance", STATUS)).otherwise(status)
    decided = rows.select_seq(is_target=is_target, has_row=has_row, status=status)
    targeted = rows["group"].filter(decided["is_target"])
    is_targeted = np.bincount(targeted.to_numpy(), minlength=len(template)) > 0

    rows = rows.with_columns_seq(decided["status"]).filter(decided["has_row"])
    rows = rows.with_columns_seq(
        unit=to_categories([rule.unit for rule in rules])[rows["rule_id"]],
        is_excused=_are_excused(rows, rules, table),
    )
    if any(rule.default for rule in rules):
        rows = rows.with_columns(takes_default=_may_take_default(rows, rules, table))
    if table.target.width > table.observed.width:
        rows = rows.join(table.target.drop("type", "slot"), _KEY, "left", maintain_order="left")
    rows.drop_in_place("template")
    _check_copied_size(rows["group"], group_of_pair)
    frame = repeat_for_pairs(rows, "group", group_of_pair)
    if has_conditions:
        frame, fallback_effects = expectations.resolve_fallbacks(frame, rules, table)
        counts = count_by_rule(rows, rules, count_pairs(rows))
        effects += expectations.count_conditions(rules, counts) + fallback_effects
    return _RowsToJudge(_with_values(frame, table), rules, is_targeted.take(group_of_pair), effects)


def _match_effects(
    matches: Sequence[PathMatches], counts: Ints, book: Rulebook
) -> Iterator[Effect]:
    """Yields what each pattern matched, from the distinct sets of patterns and their row counts."""
    for found, count in zip(matches, counts.tolist(), strict=False):
        outcomes = {
            Outcome.MATCHED_PATH: book.patterns.intersection(found.here),
            Outcome.MATCHED_CONTAINER: book.patterns.intersection(found.all_above).union(
                found.secrets.any_value
            ),
            Outcome.MATCHED_SECRET: book.patterns.intersection(
                found.at if found.secrets.hides else ()
            ),
        }
        for outcome, patterns in outcomes.items():
            yield from (Effect(pattern, outcome, count) for pattern in patterns)


def _chosen_effects(rules: Sequence[Rule], counts: Sequence[int]) -> Iterator[Effect]:
    for rule, count in zip(rules, counts, strict=True):
        for check in () if rule.condition else rule.checks:
            if check.field:
                yield Effect(ToleranceEntry(check.field, check.needs), Outcome.CHOSEN, count)


def _has_row_under_peers(has_row: pl.Expr, rules: Sequence[Rule], rows: pl.DataFrame) -> pl.Expr:
    """Narrows `has_row` where peers agree on no value: to missing paths and expected leaves."""
    is_expected = pl.Series(flag_by_rule((rule.condition for rule in rules), rows))
    is_lacking = (pl.col("target_slot") == ANY_LEAF) & _OBSERVED_TYPE.is_null()
    return (
        pl.when(_HAS_NO_VALUE)
        .then(is_lacking | (OBSERVED_IS_LEAF & is_expected))
        .otherwise(has_row)
    )


def _check_copied_size(owner_of_row: pl.Series, wanted: Ints) -> None:
    rows = np.bincount(owner_of_row.to_numpy(), minlength=wanted.max() + 1).take(wanted).sum()
    check_size(rows, MAX_BATCH_ROWS, len(wanted))


def _with_values(rows: pl.DataFrame, table: LongTable) -> pl.DataFrame:
    pair = rows["pair"].to_numpy()
    for side in SIDES:
        slot = rows.drop_in_place(f"{side}_slot").to_numpy()
        values = table.documents.values_of(side, pair, slot)
        rows = rows.hstack([values.alias(f"{side}_value")])
    return rows


def _are_excused(rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable) -> pl.Series:
    """Returns which joined rows are unexpected, but allowed by `allow_unexpected`."""
    is_unexpected = rows["status"] == "unexpected_in_observed"

    def under(*options: object) -> pl.Series:
        is_allowed = flag_by_rule((rule.allow_unexpected in options for rule in rules), rows)
        return is_unexpected & pl.Series(is_allowed)

    excused, only_members = under(True, "members"), under("members")
    if only_members.any():
        leaves = rows[_KEY].with_row_index("row").filter(only_members)
        excused = excused.scatter(_in_extra_elements(leaves, table), False)
    return excused


def _in_extra_elements(leaves: pl.DataFrame, table: LongTable) -> pl.Series:
    """Returns each `row` that is an extra element of one of the target's arrays, or lies in one.

    Each leaf climbs to the nearest path that the target has too. With the target
    `{"r": [{}]}`, `/r/0/y` stops at the object `/r/0`, and `/r/1/y` at the array `/r`.
    """
    parent = _parent_paths(table, leaves["path"].dtype)
    is_array = pl.col("type") == "array"
    arrays = table.target.filter(is_array).join(table.observed.filter(is_array), _KEY, "semi")
    extra = [leaves["row"].clear()]
    while len(leaves) and len(arrays):
        leaves = leaves.with_columns(path=parent[leaves["path"].to_physical()])
        extra.append(leaves.join(arrays, _KEY, "semi")["row"])
        leaves = leaves.filter(pl.col("path") != "").join(table.target, _KEY, "anti")
    return pl.concat(extra).sort()


def _may_take_default(rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable) -> pl.Series:
    """Returns where a default may stand in: one side lacks a scalar, but has its container."""
    has_a_scalar = pl.max_horizontal("target_slot", "observed_slot") >= 0
    is_one_sided = _TARGET_TYPE.is_null() | _OBSERVED_TYPE.is_null()
    has_default = pl.Series(flag_by_rule((rule.default for rule in rules), rows))
    wanted = rows.with_row_index("row").filter(has_default, has_a_scalar, is_one_sided)
    parent = _parent_paths(table, rows["path"].dtype)[wanted["path"].to_physical()]
    wanted = wanted.select("row", "template", path=parent)
    shared = table.target.join(table.observed, [*_KEY, "type"], "semi")
    usable = pl.concat([wanted.filter(pl.col("path") == ""), wanted.join(shared, _KEY, "semi")])
    return pl.repeat(False, len(rows), eager=True).scatter(usable["row"].sort(), True)


def _parent_paths(table: LongTable, path_enum: pl.DataType) -> pl.Series:
    """Returns the parent of each path. It may be null for a path that only an expectation has."""
    return pl.Series(table.paths).str.replace("/[^/]*$", "").cast(path_enum, strict=False)
