"""Turns the joined rows of the templates into rows for every pair, with their rules and values.

All that follows from types and rules alone is settled first, once for each group of pairs that
share a template and a ruleset.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import Flags, encode_together
from pipeline.base.vocabulary import SIDES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import STATUS, copy_groups, for_every_pair, words
from pipeline.engine.join import OBSERVED_IS_LEAF, TARGET_IS_LEAF
from pipeline.engine.judge.unexpected import are_excused
from pipeline.rules.ruleset import Rule

_TARGET_TYPE, _OBSERVED_TYPE = pl.col("target_type"), pl.col("observed_type")

_STATUS_BY_TYPES = (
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


@dataclass(frozen=True)
class Rows:
    frame: pl.DataFrame
    """`pair`, `path`, each side's type and value, `rule_id`, `unit`, `is_excused` and `status`.

    The status goes by the types, so leaves of one type are `in_tolerance` until they are checked.
    """
    rules: list[Rule]
    """By `rule_id`."""
    has_target_leaf: Flags
    """For each pair: whether anything of its target is left to judge."""


def rows_to_judge(joined: pl.DataFrame, table: LongTable, batch: BatchRules) -> Rows:
    group_of_pair, template_of_group, ruleset_of_group = encode_together(
        table.template_of_pair, batch.of_pair
    )
    group, rows = copy_groups(joined, "template", template_of_group)
    rule_id, rules = batch.assign(
        ruleset_of_group.take(group), rows["path"].to_physical().to_numpy(), table.paths
    )
    rows = rows.with_columns(
        group=group, template=template_of_group.astype(np.int32).take(group), rule_id=rule_id
    )
    rows = rows.filter(~pl.Series([rule.ignored for rule in rules], dtype=pl.Boolean)[rule_id])
    groups_with_a_leaf = rows.select("group", "target_slot").filter(TARGET_IS_LEAF)["group"]
    target_leaves = np.bincount(groups_with_a_leaf, minlength=len(template_of_group))

    rows = rows.filter(~_FILLED_ON_ONE_SIDE)
    rows = rows.with_columns(
        status=_STATUS_BY_TYPES,
        unit=words([rule.unit for rule in rules])[rows["rule_id"]],
        is_excused=are_excused(rows, rules, table),
    )
    rows = _with_values(for_every_pair(rows.drop("template"), "group", group_of_pair), table)
    return Rows(rows, rules, target_leaves.take(group_of_pair) > 0)


def _with_values(rows: pl.DataFrame, table: LongTable) -> pl.DataFrame:
    pair = rows["pair"].to_numpy()
    for side in SIDES:
        values = table.documents.values_of(side, pair, rows[f"{side}_slot"].to_numpy())
        rows = rows.drop(f"{side}_slot").with_columns(values.alias(f"{side}_value"))
    return rows
