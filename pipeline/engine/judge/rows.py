"""Turns the joined rows of the templates into rows for every pair, with their rules and values.

All that follows from types and rules alone is settled first, once for each group of pairs that
share a template and a ruleset.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.engine.arrays import Flags, Ints
from pipeline.engine.batch_rules import MARKS, WRITTEN, BatchRules
from pipeline.engine.explode.documents import ANY_LEAF, NO_VALUE, REORDERED, UNASKED
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import (
    MOST_ROWS,
    STATUS,
    by_rule,
    copy_groups,
    count_by_rule,
    for_every_pair,
    require_room,
    words,
)
from pipeline.engine.join import IS_JOINED, OBSERVED_IS_LEAF, TARGET_IS_LEAF
from pipeline.engine.judge import expectations
from pipeline.engine.judge.expectations import Required
from pipeline.report.tables import SIDES
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, EntryCheck, Outcome
from pipeline.rules.ruleset import Found, Rule, Ruleset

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
# An empty container that meets one with content has no row: the content tells the story.
_FILLED_ON_ONE_SIDE = (TARGET_IS_LEAF != OBSERVED_IS_LEAF) & _TARGET_TYPE.eq_missing(_OBSERVED_TYPE)
_IS_COMPARED = IS_JOINED & ~_FILLED_ON_ONE_SIDE
_IS_UNASKED = pl.col("target_slot") == UNASKED
_HAS_NO_VALUE = pl.col("target_slot").is_in([ANY_LEAF, UNASKED])
_IS_REORDERED = pl.col("target_slot") == REORDERED
_PLACE = ["template", "path"]


@dataclass(frozen=True)
class Rows:
    frame: pl.DataFrame
    """`pair`, `path`, each side's type and value, `rule_id`, `unit`, `is_excused` and `status`.

    The status goes by the types, so leaves of one type are `in_tolerance` until they are checked.
    If any rule has a default, `takes_default` says where it may stand in.
    """
    rules: list[Rule]
    """By `rule_id`."""
    is_targeted: Flags
    """For each pair: whether anything of its target, or an expectation, is left to judge."""
    effects: list[Effect]


def rows_to_judge(
    joined: pl.DataFrame, required: Required | None, table: LongTable, batch: BatchRules
) -> Rows:
    group_of_pair, template, ruleset = batch.groups(table.template_of_pair)
    _require_room(joined["template"], template)
    group, rows = copy_groups(joined, "template", template)
    rows = rows.with_columns_seq(group=group, template=template.astype(np.int32).take(group))
    if required:
        rows = expectations.with_required_rows(rows, required, table, template)
    rows, sizes = table.with_marks(rows), np.bincount(group_of_pair)

    def pairs_with(rows: pl.DataFrame) -> Ints:
        return sizes.take(rows["group"].to_numpy())

    ruleset = ruleset.take(rows["group"].to_numpy())
    match, matches = batch.match(ruleset, rows, table.paths)
    rule_id, rules = batch.answers_by_match(Ruleset.rule, ruleset, match, matches)
    effects = list(_matched(matches, np.bincount(match, pairs_with(rows)), batch.book))
    rows = rows.select_seq(pl.exclude(*MARKS, WRITTEN), rule_id=rule_id)
    rows = rows.filter(~by_rule((rule.ignored for rule in rules), rows))
    rows, rules = expectations.with_fallback_rows(rows, rules)
    effects += _chosen(rules, count_by_rule(rows, rules, pairs_with(rows)))

    has_row, counts, status = ~_FILLED_ON_ONE_SIDE, TARGET_IS_LEAF, STATUS_BY_TYPES
    if has_conditions := any(rule.condition for rule in rules):
        has_row = _IS_COMPARED
    if has_special_slots := (rows["target_slot"].to_numpy() < NO_VALUE).any():
        has_row, counts = _where_peers_differ(has_row, rules, rows), counts & ~_IS_UNASKED
    if has_conditions:
        has_row |= pl.Series(by_rule((rule.is_required for rule in rules), rows))
        stands_alone = by_rule(((rule.otherwise or rule).condition for rule in rules), rows)
        counts |= has_row & pl.Series(stands_alone)
        status = pl.coalesce(expectations.status_under_conditions(rows, rules), status)
    if has_special_slots:
        status = pl.when(_IS_REORDERED).then(pl.lit("out_of_tolerance", STATUS)).otherwise(status)
    found = rows.select_seq(counts=counts, has_row=has_row, status=status)
    targeted = rows["group"].filter(found["counts"])
    is_targeted = np.bincount(targeted.to_numpy(), minlength=len(template)) > 0

    rows = rows.with_columns_seq(found["status"]).filter(found["has_row"])
    rows = rows.with_columns_seq(
        unit=words([rule.unit for rule in rules])[rows["rule_id"]],
        is_excused=are_excused(rows, rules, table),
    )
    if any(rule.default for rule in rules):
        rows = rows.with_columns(takes_default=_take_defaults(rows, rules, table))
    if table.target.width > table.observed.width:
        rows = rows.join(table.target.drop("type", "slot"), _PLACE, "left", maintain_order="left")
    rows.drop_in_place("template")
    _require_room(rows["group"], group_of_pair)
    frame = for_every_pair(rows, "group", group_of_pair)
    if has_conditions:
        frame, of_fallbacks = expectations.without_unfit_rows(frame, rules, table)
        effects += expectations.effects_of(rules, count_by_rule(rows, rules, pairs_with(rows)))
        effects += of_fallbacks
    return Rows(_with_values(frame, table), rules, is_targeted.take(group_of_pair), effects)


def _matched(matches: Sequence[Found], counts: Ints, book: Rulebook) -> Iterator[Effect]:
    """Takes each distinct set of patterns, and how many paths had it."""
    for found, count in zip(matches, counts.tolist(), strict=False):
        outcomes = {
            Outcome.MATCHED_PATH: book.patterns.intersection(found.here),
            Outcome.MATCHED_CONTAINER: book.patterns.intersection(found.around).union(
                found.secrets.any_value
            ),
            Outcome.MATCHED_SECRET: book.patterns.intersection(
                found.at if found.secrets.hides else ()
            ),
        }
        for outcome, patterns in outcomes.items():
            yield from (Effect(pattern, outcome, count) for pattern in patterns)


def _chosen(rules: Sequence[Rule], counts: Sequence[int]) -> Iterator[Effect]:
    for rule, count in zip(rules, counts, strict=True):
        for check in () if rule.condition else rule.checks:
            if check.field:
                yield Effect(EntryCheck(check.field, check.needs), Outcome.CHOSEN, count)


def _where_peers_differ(has_row: pl.Expr, rules: Sequence[Rule], rows: pl.DataFrame) -> pl.Expr:
    """With no value to compare, a row is a lack of what most have, or is for an expectation."""
    is_expected = pl.Series(by_rule((rule.condition for rule in rules), rows))
    is_lacking = (pl.col("target_slot") == ANY_LEAF) & _OBSERVED_TYPE.is_null()
    return (
        pl.when(_HAS_NO_VALUE)
        .then(is_lacking | (OBSERVED_IS_LEAF & is_expected))
        .otherwise(has_row)
    )


def _require_room(owner_of_row: pl.Series, wanted: Ints) -> None:
    rows = np.bincount(owner_of_row.to_numpy(), minlength=wanted.max() + 1).take(wanted).sum()
    require_room(rows, MOST_ROWS, len(wanted))


def _with_values(rows: pl.DataFrame, table: LongTable) -> pl.DataFrame:
    pair = rows["pair"].to_numpy()
    for side in SIDES:
        slot = rows.drop_in_place(f"{side}_slot").to_numpy()
        values = table.documents.values_of(side, pair, slot)
        rows = rows.hstack([values.alias(f"{side}_value")])
    return rows


def are_excused(rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable) -> pl.Series:
    """Takes joined rows with their `template`, `rule_id` and `status`."""
    is_unexpected = rows["status"] == "unexpected_in_observed"

    def under(*options: object) -> pl.Series:
        is_allowed = by_rule((rule.allow_unexpected in options for rule in rules), rows)
        return is_unexpected & pl.Series(is_allowed)

    excused, only_members = under(True, "members"), under("members")
    if only_members.any():
        leaves = rows[_PLACE].with_row_index("row").filter(only_members)
        excused = excused.scatter(_in_extra_elements(leaves, table), False)
    return excused


def _in_extra_elements(leaves: pl.DataFrame, table: LongTable) -> pl.Series:
    """Returns each `row` that is an extra element of one of the target's arrays, or lies in one.

    Each leaf climbs to the nearest path that the target has too. With the target
    `{"r": [{}]}`, `/r/0/y` stops at the object `/r/0`, and `/r/1/y` at the array `/r`.
    """
    parent = _parents(table, leaves["path"].dtype)
    is_array = pl.col("type") == "array"
    arrays = table.target.filter(is_array).join(table.observed.filter(is_array), _PLACE, "semi")
    found = [leaves["row"].clear()]
    while len(leaves) and len(arrays):
        leaves = leaves.with_columns(path=parent[leaves["path"].to_physical()])
        found.append(leaves.join(arrays, _PLACE, "semi")["row"])
        leaves = leaves.filter(pl.col("path") != "").join(table.target, _PLACE, "anti")
    return pl.concat(found).sort()


def _take_defaults(rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable) -> pl.Series:
    """One side has a scalar, and the other lacks it in a container of the same type."""
    has_a_scalar = pl.max_horizontal("target_slot", "observed_slot") >= 0
    is_one_sided = _TARGET_TYPE.is_null() | _OBSERVED_TYPE.is_null()
    has_default = pl.Series(by_rule((rule.default for rule in rules), rows))
    wanted = rows.with_row_index("row").filter(has_default, has_a_scalar, is_one_sided)
    parent = _parents(table, rows["path"].dtype)[wanted["path"].to_physical()]
    wanted = wanted.select("row", "template", path=parent)
    shared = table.target.join(table.observed, [*_PLACE, "type"], "semi")
    found = pl.concat([wanted.filter(pl.col("path") == ""), wanted.join(shared, _PLACE, "semi")])
    return pl.repeat(False, len(rows), eager=True).scatter(found["row"].sort(), True)


def _parents(table: LongTable, words: pl.DataType) -> pl.Series:
    """Returns that of each path. One that only an expectation has may lack it."""
    return pl.Series(table.paths).str.replace("/[^/]*$", "").cast(words, strict=False)
