"""Lines target up with observed, and gives every pair its rows, rules and values."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import Flags, Ints, factorize_pairs, spread
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import NO_VALUE, Documents
from pipeline.engine.explode.table import LongTable
from pipeline.rules.ruleset import Rule

_TARGET_IS_LEAF = pl.col("target_slot") != NO_VALUE
_OBSERVED_IS_LEAF = pl.col("observed_slot") != NO_VALUE
_TYPES_DIFFER = (pl.col("target_type") != pl.col("observed_type")).fill_null(False)
# An empty container that meets one with content has no row: the content tells the story.
_FILLED_ON_ONE_SIDE = (_TARGET_IS_LEAF != _OBSERVED_IS_LEAF) & (
    pl.col("target_type") == pl.col("observed_type")
).fill_null(False)


@dataclass(frozen=True)
class Plan:
    """The rows of one pair from each group of pairs with the same layout and the same rules."""

    rows: pl.DataFrame
    """`group`, `path`, `rule` (a position in `rules`), and each side's `type` and `slot`."""
    rules: list[Rule]
    group_of_pair: Ints
    has_target_leaf: Flags
    """For each pair: whether anything of its target is left to judge."""


def join(table: LongTable, rules: BatchRules) -> Plan:
    rows = _line_up(table)
    group_of_pair, model, ruleset = factorize_pairs(table.model_of_pair, rules.of_pair)
    group, row = spread(np.bincount(rows["model"], minlength=model.max() + 1), model)
    rows = _gather(rows.drop("model"), row)
    rule, distinct = rules.assign(ruleset.take(group), rows["path"].to_numpy(), table.paths)
    is_ignored = np.array([one.ignored for one in distinct], np.bool_).take(rule)
    rows = rows.with_columns(group=group, rule=rule).filter(~is_ignored)
    judged = np.bincount(rows.filter(_TARGET_IS_LEAF)["group"], minlength=len(model)) > 0
    return Plan(rows.filter(~_FILLED_ON_ONE_SIDE), distinct, group_of_pair, judged[group_of_pair])


def with_values(rows: pl.DataFrame, group_of_pair: Ints, documents: Documents) -> pl.DataFrame:
    """A plan's rows for every `pair`, with each side's `value` in place of its slot."""
    sizes = np.bincount(rows["group"], minlength=group_of_pair.max() + 1)
    pair, row = spread(sizes, group_of_pair)
    target_slot = rows["target_slot"].to_numpy().take(row)
    observed_slot = rows["observed_slot"].to_numpy().take(row)
    return _gather(rows.drop("group", "target_slot", "observed_slot"), row).with_columns(
        pair=pair,
        target_value=pl.Series(documents.values(pair, target_slot)),
        observed_value=pl.Series(documents.values(pair + documents.pairs, observed_slot)),
    )


def _gather(rows: pl.DataFrame, positions: Ints) -> pl.DataFrame:
    """Unsigned, so that Polars need not look for positions that count from the end."""
    return rows[pl.Series(positions.view(np.uint32))]


def _line_up(table: LongTable) -> pl.DataFrame:
    """A full join on model and path, of the rows that have a leaf or two types, model by model.

    It sorts and merges, which takes a third of the time of a hash join and its sort. With the
    row's number in the low bits of its key, one column is all that has to be sorted.
    """
    nodes = table.rows
    row_bits = len(nodes).bit_length()
    place = nodes["model"].to_numpy() * np.int64(len(table.paths)) + nodes["path"].to_numpy()
    keys = np.sort(place << row_bits | np.arange(len(nodes)))
    row, place = (keys & (1 << row_bits) - 1).astype(np.uint32), keys >> row_bits
    bounds = np.flatnonzero(np.diff(place, prepend=-1, append=-1))
    # A place has one row or two, and the target's comes first.
    first, last = pl.Series(row.take(bounds[:-1])), pl.Series(row.take(bounds[1:] - 1))
    target = nodes[first].rename({"type": "target_type", "slot": "target_slot"})
    observed = nodes[["type", "slot"]][last].rename(lambda name: f"observed_{name}")
    sides = {"target": first < table.target_rows, "observed": last >= table.target_rows}
    return (
        target.hstack(observed)
        .lazy()
        .with_columns(
            *(pl.when(has).then(f"{side}_type") for side, has in sides.items()),
            *(pl.when(has).then(f"{side}_slot").otherwise(NO_VALUE) for side, has in sides.items()),
        )
        .filter(_TARGET_IS_LEAF | _OBSERVED_IS_LEAF | _TYPES_DIFFER)
        .collect(engine="in-memory")
    )
