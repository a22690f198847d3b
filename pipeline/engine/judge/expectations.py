"""What expectations change about the rows: which there are, and their status by types.

All but the last step here work on groups of pairs, before any value is looked at.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import Ints
from pipeline.base.vocabulary import SIDES, TYPE_NAMES
from pipeline.engine.batch_rules import MARKS
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import STATUS, by_rule, copy_groups, count_by_rule
from pipeline.engine.judge.required import Required
from pipeline.engine.judge.respelling import respelled_side
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.effects import Effect, EntryOf, Outcome
from pipeline.rules.ruleset import Rule

_TYPES_OR_ABSENT = (*TYPE_NAMES, None)
_TYPES, _ANCHOR_IS = pl.col("target_type", "observed_type"), pl.col("anchor_is")
_IS_OBJECT = pl.any_horizontal(_TYPES.eq_missing("object"))
_IS_ARRAY = pl.any_horizontal(_TYPES.eq_missing("array"))
_ANCHOR_FITS = (
    (_ANCHOR_IS == "anything")
    | ((_ANCHOR_IS == "there") & pl.any_horizontal(_TYPES.is_not_null()))
    | ((_ANCHOR_IS == "object") & _IS_OBJECT)
    | ((_ANCHOR_IS == "no object") & (_IS_ARRAY | ~_IS_OBJECT))
)


def with_required_rows(
    rows: pl.DataFrame, required: Required, table: LongTable, template: Ints
) -> pl.DataFrame:
    """Adds the paths that an expectation names and the join left out: absent ones, and containers.

    `template` is that of each `group`.
    """
    words = rows["path"].dtype
    lacking = required.demands.with_columns(
        pl.col("path", "anchor", "unless").cast(words, strict=False)
    )
    position, lacking = copy_groups(lacking, "code", required.code)
    group = required.group.take(position)
    lacking = lacking.with_columns(group=group, template=template.astype(np.int32).take(group))
    lacking = lacking.join(rows, ["group", "path"], "anti", maintain_order="left")
    if (lacking["anchor_is"] != "anything").any():
        lacking = _with_types(lacking, table, "anchor").filter(_ANCHOR_FITS).select(lacking.columns)
        is_spared = pl.any_horizontal(_TYPES.is_not_null())
        lacking = _with_types(lacking, table, "unless").filter(~is_spared).select(lacking.columns)
    lacking = lacking.unique(["group", "path"], keep="first", maintain_order=True)
    if lacking.is_empty():
        return rows
    lacking = _with_types(lacking, table, "path")
    lacking = lacking.with_columns(target_slot=NO_VALUE, observed_slot=NO_VALUE)
    marks = MARKS if (lacking["names"] != 0).any() else []
    return _added(rows, lacking.select(*rows.columns, *marks).cast(rows.schema))


def _with_types(rows: pl.DataFrame, table: LongTable, path: str) -> pl.DataFrame:
    """Adds each side's type at the paths of one column."""
    for side in SIDES:
        types = getattr(table, side).select("template", **{path: "path", f"{side}_type": "type"})
        rows = rows.join(types, ["template", path], "left", maintain_order="left")
    return rows


def with_fallback_rows(rows: pl.DataFrame, rules: list[Rule]) -> tuple[pl.DataFrame, list[Rule]]:
    """Whether a target can give a bound depends on its value, which a group does not share.

    So such a row is doubled, under the rule that holds `otherwise`, and `without_unfit_rows` drops
    one of the two. The rules are doubled as well: the fallbacks are the second half.
    """
    if not any(rule.otherwise for rule in rules):
        return rows, rules
    doubles = rows.filter(by_rule((rule.otherwise for rule in rules), rows))
    rows = _added(rows, doubles.with_columns(pl.col("rule_id") + len(rules)))
    return rows, rules + [rule.otherwise or rule for rule in rules]


def status_under_conditions(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Returns what the observed type alone says; null for a row with no condition."""
    table = pl.Series(
        [rule.condition and rule.condition.status(t) for rule in rules for t in _TYPES_OR_ABSENT],
        dtype=pl.UInt8,
    )
    type_ = rows["observed_type"].to_physical().fill_null(_TYPES_OR_ABSENT.index(None))
    return table.cat.to(STATUS)[rows["rule_id"] * len(_TYPES_OR_ABSENT) + type_]


def without_unfit_rows(
    rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable
) -> tuple[pl.DataFrame, list[Effect]]:
    """Takes the rows of every pair. Keeps a condition where the target gives it its bound."""
    half = len(rules) // 2
    conditions = [rule.condition if rule.otherwise else None for rule in rules[:half]] * 2
    is_kept, effects = np.ones(len(rows), np.bool_), []
    for kind in {type(condition) for condition in conditions if condition}:
        row = np.flatnonzero(by_rule((type(condition) is kind for condition in conditions), rows))
        doubled = rows.select("pair", "rule_id", "target_type", "target_slot")[row]
        value = table.documents.values_of(
            "target", doubled["pair"].to_numpy(), doubled["target_slot"].to_numpy()
        )
        doubled = doubled.with_columns(target_value=value)
        doubled = respelled_side(doubled, "target", [*rules[:half]] * 2)
        fits = doubled.select(kind.target_fits.fill_null(False)).to_series()
        is_kept[row] = fits == (doubled["rule_id"] < half)
        first = doubled["rule_id"] < half
        is_misread = ~fits & doubled["target_type"].eq_missing("string")
        for outcome, is_counted in ((Outcome.APPLIED, fits), (Outcome.DOUBTED, is_misread)):
            counts = count_by_rule(doubled, rules, (first & is_counted).to_numpy())
            effects += _effects(conditions, outcome, counts)
    return rows if is_kept.all() else rows.filter(is_kept), effects


def effects_of(rules: Sequence[Rule], counts: Sequence[int]) -> list[Effect]:
    """A condition that needs the target has applied only once `without_unfit_rows` keeps it."""
    sure = [None if rule.otherwise else rule.condition for rule in rules]
    return [
        *_effects([rule.condition for rule in rules], Outcome.CHOSEN, counts),
        *_effects(sure, Outcome.APPLIED, counts),
    ]


def _effects(
    conditions: Sequence[Condition | None], outcome: Outcome, counts: Sequence[int]
) -> list[Effect]:
    return [
        Effect(EntryOf("expect", condition.field), outcome, count)
        for condition, count in zip(conditions, counts, strict=True)
        if condition and condition.field
    ]


def _added(rows: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([rows, more], how="diagonal").sort("group", maintain_order=True)
