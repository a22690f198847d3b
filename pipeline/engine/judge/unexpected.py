"""Which unexpected leaves `allow_unexpected` excuses."""

from collections.abc import Sequence

import polars as pl

from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import by_rule
from pipeline.rules.ruleset import Rule

_PLACE = ["template", "path"]


def are_excused(rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable) -> pl.Series:
    """Takes joined rows with their `template` and `rule_id`."""

    def under(*options: object) -> pl.Series:
        is_allowed = by_rule((rule.allow_unexpected in options for rule in rules), rows)
        return rows["target_type"].is_null() & pl.Series(is_allowed)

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
    parent = pl.Series(table.paths).str.replace("/[^/]*$", "")
    # A path that only an expectation has may lack its parent. No unexpected leaf does.
    parent = parent.cast(leaves["path"].dtype, strict=False)
    is_array = pl.col("type") == "array"
    arrays = table.target.filter(is_array).join(table.observed.filter(is_array), _PLACE, "semi")
    found = [leaves["row"].clear()]
    while len(leaves) and len(arrays):
        leaves = leaves.with_columns(path=parent[leaves["path"].to_physical()])
        found.append(leaves.join(arrays, _PLACE, "semi")["row"])
        leaves = leaves.filter(pl.col("path") != "").join(table.target, _PLACE, "anti")
    return pl.concat(found).sort()
