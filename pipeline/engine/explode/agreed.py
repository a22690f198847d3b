"""Targets that come as rows of the long table, and not as documents.

Peers decide each path by itself, so no document need have just the paths that they agree on. A
batch is exploded with empty targets, and each template then gets the rows of its group.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags, Ints, starts_of
from pipeline.engine.batch_rules import MARKS
from pipeline.engine.batch_size import MOST_ROWS, require_room
from pipeline.engine.explode.documents import ANY_LEAF, NO_VALUE, UNDECIDED
from pipeline.engine.explode.table import Demands, LongTable
from pipeline.engine.frames import TYPE, copy_groups
from pipeline.rules.book import Overrides

GROUP = "peer_group"
"""The column of a batch that has each pair's group, as a position in an `Agreement`'s lists."""

_AGREED = pl.col("agreed")
_SLOT = (
    pl.when(_AGREED == "value")
    .then(pl.int_range(pl.len()).over("group"))
    .when(_AGREED == "present")
    .then(ANY_LEAF)
    .otherwise(NO_VALUE)
)


@dataclass(frozen=True)
class Agreement:
    """What the groups of a batch agree on."""

    overrides: list[Overrides]
    """For each group. A secret of one of its devices holds for all."""
    rows: pl.DataFrame | None = None
    """None until they have voted. Else each `group` and `path` that most of it do not lack.

    It has `agreed`, the target's `type` and `value`, the `MARKS`, `is_secret` and
    `has_secret_name`. The rows are sorted by group, and a group with no target has none.
    """
    needs_all: Flags | None = None
    """For each group: whether most means all. It then leaves out the paths that are `nothing`."""

    def with_secrets(self, pairs: pa.Table, own: Iterable[Overrides]) -> Iterator[Overrides]:
        groups = map(self.overrides.__getitem__, pairs[GROUP].to_pylist())
        return map(Overrides.with_secrets_of, own, groups)

    def demands(self, pairs: pa.Table) -> Demands:
        paths = None if self.rows is None else self._targets(self.rows, pairs)["path"]
        return Demands(kept_apart=pairs[GROUP].to_numpy(), more_paths=paths)

    def have_targets(self, pairs: pa.Table) -> Flags:
        return np.isin(pairs[GROUP], () if self.rows is None else self.rows["group"].unique())

    def laid_into(self, table: LongTable, pairs: pa.Table) -> LongTable:
        """Takes a table that was exploded under the `demands`."""
        if self.rows is None:
            return table
        group_of_pair, words = pairs[GROUP].to_numpy(), table.observed["path"].dtype
        group = groups_of_templates(table, group_of_pair)
        targets = self._targets(self.rows, pairs).cast({"path": words, "type": TYPE})
        sizes = np.bincount(targets["group"], minlength=len(self.overrides))
        require_room(sizes.take(group).sum(), MOST_ROWS, len(pairs))
        template, rows = copy_groups(
            targets.with_columns(slot=_SLOT).drop("agreed", "value"), "group", group
        )
        rows = pl.concat(
            [rows.with_columns(template=template), self._undecided(self.rows, table, group)],
            how="diagonal_relaxed",
        ).sort("template", maintain_order=True)
        values = targets["value"].fill_null("").to_arrow()
        return replace(
            table,
            target=rows.select(*table.target.columns, "is_secret").cast(table.target.schema),
            documents=table.documents.with_target_values(
                values, starts_of(sizes).take(group_of_pair)
            ),
            marks=_with_marks(table.marks, rows),
            secret_elements=rows.filter("has_secret_name").select("template", "path"),
        )

    @staticmethod
    def _targets(rows: pl.DataFrame, pairs: pa.Table) -> pl.DataFrame:
        """The root, whose path is empty, only shows that a group has voted."""
        is_wanted = pl.col("group").is_in(pl.Series(pairs[GROUP]).unique().implode())
        return rows.filter(is_wanted, _AGREED != "nothing", pl.col("path") != "")

    def _undecided(self, rows: pl.DataFrame, table: LongTable, group: Ints) -> pl.DataFrame:
        """Returns a row for each observed path on which its group says nothing."""
        listed = rows.select("group", "agreed", "is_secret", "has_secret_name", "path")
        listed = listed.cast({"path": table.observed["path"].dtype}, strict=False)
        observed = table.observed.select("template", "path")
        of_row = group.take(observed["template"].to_numpy())
        needs_all = False if self.needs_all is None else pl.Series(self.needs_all.take(of_row))
        return (
            observed.with_columns(group=of_row, needs_all=needs_all)
            .join(listed, ["group", "path"], "left", maintain_order="left")
            .filter((_AGREED == "nothing").fill_null(pl.col("needs_all")))
            .with_columns(slot=UNDECIDED)
        )


def groups_of_templates(table: LongTable, group_of_pair: Ints) -> Ints:
    group = np.zeros(table.template_of_pair.max() + 1, np.int32)
    group[table.template_of_pair] = group_of_pair
    return group


def _with_marks(marks: pl.DataFrame | None, rows: pl.DataFrame) -> pl.DataFrame | None:
    more = rows.select("template", "path", *MARKS).filter(pl.col(MARKS[0]) != 0)
    if marks is None:
        return more if len(more) else None
    both = pl.concat([marks, more.cast(marks.schema)])
    return both.group_by("template", "path").agg(pl.col(MARKS).bitwise_or())
