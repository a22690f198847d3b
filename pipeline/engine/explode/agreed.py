"""Targets that come as rows of the long table, and not as documents.

Peers decide each path by itself, so no document need have just the paths that they agree on. A
batch is exploded with empty targets, and each template then gets the rows of its group.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Flags, Ints, starts_of
from pipeline.engine.batch_rules import MARKS, merged_marks
from pipeline.engine.explode.documents import ANY_LEAF, NO_VALUE, UNASKED
from pipeline.engine.explode.table import Demands, LongTable
from pipeline.engine.frames import MOST_ROWS, TYPE, copy_groups, require_room

GROUP = "peer_group"
"""The column of a batch that has each pair's group, as a position in `Agreement.groups`."""

_AGREED = pl.col("agreed")
_SLOT = (
    pl.when(_AGREED == "value")
    .then(pl.int_range(pl.len()).over("group"))
    .when(_AGREED == "present")
    .then(ANY_LEAF)
    .otherwise(NO_VALUE)
)


class GroupTerms(NamedTuple):
    has_target: bool = False
    needs_all: bool = False
    """Whether most means all. A path with no row is then `nothing`, and not `absent`."""


@dataclass(frozen=True)
class Agreement:
    """What the groups of a batch agree on."""

    groups: list[GroupTerms]
    rows: pl.DataFrame | None = None
    """None until they have voted. Else each `group` and `path` that most of it do not lack, in the
    order of the groups: `agreed`, `type`, `value`, the `MARKS`, `is_secret` and `has_secret_name`.
    """

    def demands(self, pairs: pa.Table) -> Demands:
        return Demands(kept_apart=pairs[GROUP].to_numpy())

    def have_targets(self, pairs: pa.Table) -> Flags:
        have_targets: Flags = np.take([group.has_target for group in self.groups], pairs[GROUP])
        return have_targets

    def laid_into(self, table: LongTable, pairs: pa.Table) -> LongTable:
        """Takes a table that was exploded under the `demands`."""
        if self.rows is None:
            return table
        targets = _targets(self.rows, pairs)
        table = table.with_paths(targets["path"])
        group_of_pair, words = pairs[GROUP].to_numpy(), table.observed["path"].dtype
        group = table.of_templates(group_of_pair)
        targets = targets.cast({"path": words, "type": TYPE})
        sizes = np.bincount(targets["group"], minlength=len(self.groups))
        require_room(sizes.take(group).sum(), MOST_ROWS, len(pairs))
        values = targets["value"].fill_null("").to_arrow()
        targets = targets.with_columns(slot=_SLOT).drop("agreed", "value")
        template, rows = copy_groups(targets, "group", group)
        parts = [rows.with_columns(template=template), self._unasked(self.rows, table, group)]
        rows = pl.concat(parts, how="diagonal_relaxed")
        elements = rows.filter("has_secret_name").select("template", "path")
        return replace(
            table,
            target=rows.select(*table.target.columns, "is_secret").cast(table.target.schema),
            documents=table.documents.with_target_values(values, starts_of(sizes)[group_of_pair]),
            marks=_with_marks(table.marks, rows),
            # In one order every night, so that each keeps its number while the group keeps them.
            secret_elements=elements.sort("template", pl.col("path").cast(pl.String)),
        )

    def _unasked(self, rows: pl.DataFrame, table: LongTable, group: Ints) -> pl.DataFrame:
        """Returns a row for each observed path on which its group says nothing."""
        unanimous = [code for code, group in enumerate(self.groups) if group.needs_all]
        needs_all = pl.col("group").is_in(unanimous)
        listed = rows.filter((_AGREED == "nothing") | needs_all)
        listed = listed.select("group", "path", "agreed", "is_secret", "has_secret_name")
        listed = listed.cast({"path": table.observed["path"].dtype}, strict=False)
        observed = table.observed.select("template", "path")
        return (
            observed.with_columns(group=group.take(observed["template"].to_numpy()))
            .join(listed, ["group", "path"], "left", maintain_order="left")
            .filter((_AGREED == "nothing").fill_null(needs_all))
            .with_columns(slot=UNASKED)
        )


def _targets(rows: pl.DataFrame, pairs: pa.Table) -> pl.DataFrame:
    is_wanted = pl.col("group").is_in(pl.Series(pairs[GROUP]).unique().implode())
    return rows.filter(is_wanted, ~_AGREED.is_in(["nothing", "absent"]))


def _with_marks(marks: pl.DataFrame | None, rows: pl.DataFrame) -> pl.DataFrame | None:
    more = rows.select("template", "path", *MARKS).filter(pl.col(MARKS[0]) != 0)
    if marks is None:
        return more if len(more) else None
    both = pl.concat([marks, more], how="diagonal_relaxed").cast(marks.schema)
    return merged_marks(both)
