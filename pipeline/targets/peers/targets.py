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

from pipeline.engine.batch_rules import MARKS
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.agreed import GROUP, Agreement, GroupTerms
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import Rulebook, rulebook_of
from pipeline.rules.checks.numbers import BEYOND_A_DOUBLE
from pipeline.targets.peers.groups import NO_GROUP, Group, Groups, Part, label_of
from pipeline.targets.source import TargetSource, TargetTally

PEERS = "peers"
"""The `target_source` of every value."""
AGREED = pa.schema(
    {
        "group_id": pa.int32(),
        **dict.fromkeys(("path", "agreed", "type", "value"), pa.large_string()),
        **dict.fromkeys(MARKS, pa.uint64()),
        **dict.fromkeys(("is_secret", "has_secret_name"), pa.bool_()),
    }
)


_WAIVED = pl.Schema(
    {
        "group_id": pl.Int32(),
        **dict.fromkeys(("path", "observed_type", "observed_value", "waiver"), pl.String()),
    }
)


class Terms(NamedTuple):
    """How a group stands tonight. The defaults are for one that has no vote."""

    needs_all: bool = False
    """Whether most of it means all."""
    is_too_new: bool = False
    """Whether it is small, and has no earlier date to be held to."""
    has_a_value: bool = False


@dataclass(frozen=True)
class PeerTargets(TargetSource):
    groups: Groups
    terms: dict[int, Terms]
    """By the number of each group that has a vote."""
    agreed: Part | None
    """Its rows of `sql/peers/for_shards.sql`, if it has any."""
    out_of_range: frozenset[str]

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        codes, groups = self.groups.of(batch)
        agreement = self._agreement(groups)
        batch = batch.append_column(GROUP, pa.array(codes))
        for comparison in compare(batch, book, run_date, agreement):
            comparison = self._with_rejects(comparison)
            self._count_the_untargeted(comparison, groups, tally)
            rows = comparison.rows
            source = pl.when(rows["target_value"].is_not_null()).then(
                pl.lit(PEERS, pl.Enum([PEERS]))
            )
            yield replace(comparison, rows=rows.with_columns(target_source=source))

    def _agreement(self, groups: list[Group]) -> Agreement:
        """A shard may have far more groups than one of its batches, so only those are kept."""
        terms = [
            GroupTerms(one.has_a_value and not one.is_too_new, one.needs_all)
            for one in (self.terms.get(group.number, Terms()) for group in groups)
        ]
        numbers = pa.array([group.number for group in groups], pa.int32())
        parts = (
            batch.append_column("group", pc.index_in(batch["group_id"], numbers))
            for batch in chain(
                [pa.RecordBatch.from_pylist([], AGREED)], self.agreed.read() if self.agreed else ()
            )
        )
        wanted = pa.Table.from_batches(part.filter(part["group"].is_valid()) for part in parts)
        return Agreement(terms, pl.DataFrame(wanted).sort("group"))

    def _with_rejects(self, comparison: ComparedBatch) -> ComparedBatch:
        if not self.out_of_range:
            return comparison
        is_listed = pl.Series(comparison.pairs["doc_id"]).is_in(list(self.out_of_range))
        faults = dict.fromkeys(is_listed.arg_true(), BEYOND_A_DOUBLE) | comparison.faults
        rows = comparison.rows.filter(~pl.col("pair").is_in(list(faults)))
        return replace(comparison, rows=rows, faults=faults)

    def _count_the_untargeted(
        self, comparison: ComparedBatch, groups: list[Group], tally: TargetTally
    ) -> None:
        pairs = comparison.pairs
        is_seen = ~pairs["is_silent"].to_numpy()
        is_seen[list(comparison.faults)] = False
        for name in self.groups.labels:
            tally.lacking[name] += int((is_seen & label_of(pairs, name).is_null().to_numpy()).sum())
        sizes = np.bincount(pairs[GROUP].to_numpy()[is_seen], minlength=len(groups)).tolist()
        for group, devices in zip(groups, sizes, strict=True):
            if (terms := self.terms.get(group.number)) is None:
                tally.alone += devices * (group != NO_GROUP)
            elif terms.is_too_new:
                tally.in_new_small_groups += devices
            elif not terms.has_a_value:
                tally.with_no_agreed_value += devices


class WaivedTask(NamedTuple):
    shard: Shard
    targets: PeerTargets
    rules: bytes
    run_date: date
    places: pl.DataFrame
    """Each `group_id` and `path` that is asked about."""


def count_waived(task: WaivedTask) -> pl.DataFrame:
    """Counts the `devices` that are waived for good at some places, by value and `waiver`."""
    book, found = rulebook_of(task.rules), [_WAIVED.to_frame()]

    def groups_of(pairs: pa.Table) -> pl.Series:
        codes, groups = task.targets.groups.of(pairs)
        return pl.Series([group.number for group in groups], dtype=pl.Int32)[codes]

    for batch, _ in open_shard(task.shard, FeedTally()):
        wanted = batch.filter(groups_of(batch).is_in(task.places["group_id"].implode()).to_arrow())
        for comparison in task.targets.compare(wanted, book, task.run_date, TargetTally()):
            is_lasting = pl.col("waiver_place").cast(pl.String).is_in(book.waivers.with_no_end)
            rows = comparison.rows.filter(is_lasting)
            rows = rows.filter((comparison.presence == "compared")[rows["pair"]])
            rows = rows.with_columns(group_id=groups_of(comparison.pairs)[rows["pair"]])
            rows = rows[_WAIVED.names()].cast(_WAIVED)
            found.append(rows.join(task.places, task.places.columns, "semi"))
    return pl.concat(found).group_by(_WAIVED.names()).len("devices")
