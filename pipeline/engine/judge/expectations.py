"""What expectations change about the rows: which there are, and their status by types.

All but the last step here work on groups of pairs, before any value is looked at.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import Ints, encode_objects
from pipeline.base.vocabulary import SIDES, TYPE_NAMES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import STATUS, copy_groups, flags
from pipeline.rules.ruleset import Rule
from pipeline.rules.usage import Usage

_TYPES_OR_ABSENT = (*TYPE_NAMES, None)


def with_required_rows(
    rows: pl.DataFrame, table: LongTable, batch: BatchRules, template: Ints, ruleset: Ints
) -> pl.DataFrame:
    """Adds the paths that an expectation names and the join left out: absent ones, and containers.

    `template` and `ruleset` are those of each `group`.
    """
    code_of_ruleset, distinct = encode_objects(one.required_paths for one in batch.rulesets)
    if not any(distinct):
        return rows
    required = pl.DataFrame(
        [(code, path) for code, paths in enumerate(distinct) for path in sorted(paths)],
        {"code": pl.Int32, "path": rows["path"].dtype},
        orient="row",
    )
    group, lacking = copy_groups(required, "code", code_of_ruleset.take(ruleset))
    lacking = lacking.with_columns(group=group, template=template.astype(np.int32).take(group))
    lacking = lacking.join(rows, ["group", "path"], "anti", maintain_order="left")
    if lacking.is_empty():
        return rows
    for side in SIDES:
        types = getattr(table, side).select(
            "template", "path", pl.col("type").alias(f"{side}_type")
        )
        lacking = lacking.join(types, ["template", "path"], "left", maintain_order="left")
    lacking = lacking.with_columns(target_slot=NO_VALUE, observed_slot=NO_VALUE)
    return _added(rows, lacking.select(rows.columns).cast(rows.schema))


def with_fallback_rows(rows: pl.DataFrame, rules: list[Rule]) -> tuple[pl.DataFrame, list[Rule]]:
    """Whether a target can give a bound depends on its value, which a group does not share.

    So such a row is doubled, under the rule that holds `otherwise`, and `without_unfit_rows` drops
    one of the two. The rules are doubled as well: the fallbacks are the second half.
    """
    if not any(rule.otherwise for rule in rules):
        return rows, rules
    doubles = rows.filter(flags(rule.otherwise for rule in rules)[rows["rule_id"]])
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


def without_unfit_rows(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.DataFrame:
    """Takes rows with their values. Keeps the condition where the target gives it a bound."""
    half = len(rules) // 2
    kinds = [type(one.condition) if one.condition and one.otherwise else None for one in rules]
    kinds = kinds[:half] * 2
    unfit = []
    for kind in filter(None, set(kinds)):
        is_doubled = flags(one is kind for one in kinds)[rows["rule_id"]]
        doubled = rows.select("rule_id", "target_type", "target_value").with_row_index("row")
        is_fallback = pl.col("rule_id") >= half
        doubled = doubled.filter(is_doubled)
        unfit.append(doubled.filter(kind.target_fits.fill_null(False) == is_fallback)["row"])
    if not unfit:
        return rows
    return rows.filter(
        pl.repeat(True, len(rows), eager=True).scatter(pl.concat(unfit).sort(), False)
    )


def note_usage(chosen: pl.Series, applied: pl.Series, rules: Sequence[Rule], usage: Usage) -> None:
    """Takes the `rule_id` of the rows that conditions won, and of those that they kept."""
    for noted, rule_ids in (
        (usage.expectations_chosen, chosen),
        (usage.expectations_applied, applied),
    ):
        conditions = (rules[rule_id].condition for rule_id in rule_ids.unique())
        noted.update(one.field for one in conditions if one and one.field)


def _added(rows: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([rows, more]).sort("group", maintain_order=True)
