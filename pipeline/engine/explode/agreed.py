"""Targets that come as rows of the long table, and not as documents.

Peers decide each path by itself, so no document need have just the paths that they agree on. A
batch is exploded with empty targets, and each template then gets the rows of its group.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Bools, Ints, offsets_of
from pipeline.engine.batch_rules import NAME_BITS, merge_name_bits
from pipeline.engine.explode.documents import ANY_LEAF, NO_VALUE, UNDECIDED
from pipeline.engine.explode.table import ExplodeOptions, LongTable
from pipeline.engine.frames import MAX_BATCH_ROWS, TYPE, check_size, copy_groups

PEER_GROUP = "peer_group"
"""The column of a batch that has each pair's group, as an index into `AgreedTargets.groups`."""

_AGREED = pl.col("agreed")
_SLOT = (
    pl.when(_AGREED == "value")
    .then(pl.int_range(pl.len()).over("group"))
    .when(_AGREED == "present")
    .then(ANY_LEAF)
    .otherwise(NO_VALUE)
)


class GroupSettings(NamedTuple):
    has_target: bool = False
    needs_all: bool = False
    """Whether a majority takes every peer. An unlisted path is then `nothing`, not `absent`."""


@dataclass(frozen=True)
class AgreedTargets:
    """What the groups of a batch agree on."""

    groups: list[GroupSettings]
    rows: pl.DataFrame | None = None
    """A row for each `group` and `path`, unless most of the group lack it. None before the vote.

    It is sorted by group, and has `agreed`, `type`, `value`, the `NAME_BITS`, `is_secret` and
    `has_secret_name`.
    """

    def explode_options(self, pairs: pa.Table) -> ExplodeOptions:
        return ExplodeOptions(template_key=pairs[PEER_GROUP].to_numpy())

    def have_targets(self, pairs: pa.Table) -> Bools:
        have_targets: Bools = np.take(
            [group.has_target for group in self.groups], pairs[PEER_GROUP]
        )
        return have_targets

    def fill_targets(self, table: LongTable, pairs: pa.Table) -> LongTable:
        """Puts the agreed rows into a table that was exploded with `explode_options`."""
        if self.rows is None:
            return table
        targets = _target_rows(self.rows, pairs)
        table = table.with_paths(targets["path"])
        group_of_pair, path_enum = pairs[PEER_GROUP].to_numpy(), table.observed["path"].dtype
        group = table.per_template(group_of_pair)
        targets = targets.cast({"path": path_enum, "type": TYPE})
        sizes = np.bincount(targets["group"], minlength=len(self.groups))
        check_size(sizes.take(group).sum(), MAX_BATCH_ROWS, len(pairs))
        values = targets["value"].fill_null("").to_arrow()
        targets = targets.with_columns(slot=_SLOT).drop("agreed", "value")
        template, rows = copy_groups(targets, "group", group)
        undecided = self._undecided_rows(self.rows, table, group)
        rows = pl.concat([rows.with_columns(template=template), undecided], how="diagonal_relaxed")
        elements = rows.filter("has_secret_name").select("template", "path")
        return replace(
            table,
            target=rows.select(*table.target.columns, "is_secret").cast(table.target.schema),
            documents=table.documents.with_target_values(values, offsets_of(sizes)[group_of_pair]),
            name_bits=_add_name_bits(table.name_bits, rows),
            # Sorted, so that a masked element keeps its number from one night to the next.
            known_secret_elements=elements.sort("template", pl.col("path").cast(pl.String)),
        )

    def _undecided_rows(self, rows: pl.DataFrame, table: LongTable, group: Ints) -> pl.DataFrame:
        """Returns a row for each observed path on which the pair's group agrees on nothing."""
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
            .with_columns(slot=UNDECIDED)
        )


def _target_rows(rows: pl.DataFrame, pairs: pa.Table) -> pl.DataFrame:
    is_wanted = pl.col("group").is_in(pl.Series(pairs[PEER_GROUP]).unique().implode())
    return rows.filter(is_wanted, ~_AGREED.is_in(["nothing", "absent"]))


def _add_name_bits(name_bits: pl.DataFrame | None, rows: pl.DataFrame) -> pl.DataFrame | None:
    added = rows.select("template", "path", *NAME_BITS).filter(pl.col(NAME_BITS[0]) != 0)
    if name_bits is None:
        return added if len(added) else None
    both = pl.concat([name_bits, added], how="diagonal_relaxed").cast(name_bits.schema)
    return merge_name_bits(both)
