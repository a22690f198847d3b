"""Compares the devices of a shard with what their groups agree on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.batch_rules import NAME_BITS
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.agreed import PEER_GROUP, AgreedTargets, GroupSettings
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import Rulebook
from pipeline.rules.checks.numbers import BEYOND_A_DOUBLE
from pipeline.rules.files import unpack_rulebook
from pipeline.targets.peers.groups import (
    NO_GROUP,
    PeerGroup,
    ScratchPartition,
    ShardGroups,
    label_values,
)
from pipeline.targets.source import TargetSource, TargetTally

_PEERS_SOURCE = pl.lit("peers", pl.Enum(["peers"]))
"""The `target_source` of every value."""
AGREED_PATHS = pa.schema(
    {
        "group_id": pa.int32(),
        **dict.fromkeys(("path", "agreed", "type", "value"), pa.large_string()),
        **dict.fromkeys(NAME_BITS, pa.uint64()),
        **dict.fromkeys(("is_secret", "has_secret_name"), pa.bool_()),
    }
)
_WAIVED_ROWS = pl.Schema(
    {
        "group_id": pl.Int32(),
        **dict.fromkeys(("path", "observed_type", "observed_value", "waiver"), pl.String()),
    }
)


class GroupStatus(NamedTuple):
    """What tonight's vote means for a group. The defaults are for a group that does not vote."""

    needs_all: bool = False
    """Whether a majority takes every device of the group."""
    is_too_new: bool = False
    """Whether the group is small, and has no earlier date to be compared with."""
    has_a_value: bool = False


@dataclass(frozen=True)
class PeerTargets(TargetSource):
    groups: ShardGroups
    statuses: dict[int, GroupStatus]
    """The status of each group that votes, by group number."""
    agreed: ScratchPartition | None
    """The shard's rows of `sql/peers/for_shards.sql`, if it has any."""
    out_of_range: frozenset[str]

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        codes, groups = self.groups.encode(batch)
        agreement = self._load_agreement(groups)
        batch = batch.append_column(PEER_GROUP, pa.array(codes))
        for comparison in compare(batch, book, run_date, agreement):
            comparison = self._with_rejects(comparison)
            self._count_untargeted(comparison, groups, tally)
            rows = comparison.rows
            source = pl.when(rows["target_value"].is_not_null()).then(_PEERS_SOURCE)
            yield replace(comparison, rows=rows.with_columns(target_source=source))

    def _load_agreement(self, groups: list[PeerGroup]) -> AgreedTargets:
        """Loads the agreed paths of one batch's groups only, as a shard may have far more."""
        terms = [
            GroupSettings(one.has_a_value and not one.is_too_new, one.needs_all)
            for one in (self.statuses.get(group.number, GroupStatus()) for group in groups)
        ]
        numbers = pa.array([group.number for group in groups], pa.int32())
        empty = pa.RecordBatch.from_pylist([], AGREED_PATHS)
        chunks = (
            chunk.append_column("group", pc.index_in(chunk["group_id"], numbers))
            for chunk in chain([empty], self.agreed.read() if self.agreed else ())
        )
        wanted = pa.Table.from_batches(chunk.filter(chunk["group"].is_valid()) for chunk in chunks)
        return AgreedTargets(terms, pl.DataFrame(wanted).sort("group"))

    def _with_rejects(self, comparison: ComparedBatch) -> ComparedBatch:
        if not self.out_of_range:
            return comparison
        is_out_of_range = pl.Series(comparison.pairs["doc_id"]).is_in(list(self.out_of_range))
        errors = dict.fromkeys(is_out_of_range.arg_true(), BEYOND_A_DOUBLE) | comparison.errors
        rows = comparison.rows.filter(~pl.col("pair").is_in(list(errors)))
        return replace(comparison, rows=rows, errors=errors)

    def _count_untargeted(
        self, comparison: ComparedBatch, groups: list[PeerGroup], tally: TargetTally
    ) -> None:
        pairs = comparison.pairs
        is_seen = ~pairs["is_silent"].to_numpy()
        is_seen[list(comparison.errors)] = False
        for name in self.groups.labels:
            lacks_label = label_values(pairs, name).is_null().to_numpy()
            tally.missing_label[name] += int((is_seen & lacks_label).sum())
        sizes = np.bincount(pairs[PEER_GROUP].to_numpy()[is_seen], minlength=len(groups)).tolist()
        for group, devices in zip(groups, sizes, strict=True):
            if (status := self.statuses.get(group.number)) is None:
                tally.without_peers += devices * (group != NO_GROUP)
            elif status.is_too_new:
                tally.in_new_small_groups += devices
            elif not status.has_a_value:
                tally.with_no_agreed_value += devices


class CountWaivedTask(NamedTuple):
    shard: Shard
    targets: PeerTargets
    rules: bytes
    run_date: date
    paths: pl.DataFrame
    """Each `group_id` and `path` to count at."""


def count_waived(task: CountWaivedTask) -> pl.DataFrame:
    """Counts the `devices` with a waiver that never ends, by group, path, value and `waiver`."""
    book, found = unpack_rulebook(task.rules), [_WAIVED_ROWS.to_frame()]

    def group_ids(pairs: pa.Table) -> pl.Series:
        codes, groups = task.targets.groups.encode(pairs)
        return pl.Series([group.number for group in groups], dtype=pl.Int32)[codes]

    for batch, _ in open_shard(task.shard, FeedTally()):
        wanted = batch.filter(group_ids(batch).is_in(task.paths["group_id"].implode()).to_arrow())
        for comparison in task.targets.compare(wanted, book, task.run_date, TargetTally()):
            has_no_end = pl.col("waiver_place").cast(pl.String).is_in(book.waivers.open_ended)
            rows = comparison.rows.filter(has_no_end)
            rows = rows.filter((comparison.presence == "compared")[rows["pair"]])
            rows = rows.with_columns(group_id=group_ids(comparison.pairs)[rows["pair"]])
            rows = rows[_WAIVED_ROWS.names()].cast(_WAIVED_ROWS)
            found.append(rows.join(task.paths, task.paths.columns, "semi"))
    return pl.concat(found).group_by(_WAIVED_ROWS.names()).len("devices")
