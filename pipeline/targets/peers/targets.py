"""Compares the devices of a shard with what their groups agree on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.batch_rules import MARKS
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.agreed import GROUP, Agreement, GroupTerms
from pipeline.rules.book import Rulebook
from pipeline.rules.checks.numbers import BEYOND_A_DOUBLE
from pipeline.targets.peers.groups import NO_GROUP, Group, Groups, label_of
from pipeline.targets.peers.parts import Part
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


@dataclass(frozen=True)
class PeerTargets(TargetSource):
    groups: Groups
    needs_all: dict[int, bool]
    """By the number of each group that is large enough: whether most of it means all."""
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
            self._count_the_alone(comparison, groups, agreement, tally)
            rows = comparison.rows
            source = pl.when(rows["target_value"].is_not_null()).then(
                pl.lit(PEERS, pl.Enum([PEERS]))
            )
            yield replace(comparison, rows=rows.with_columns(target_source=source))

    def _agreement(self, groups: list[Group]) -> Agreement:
        """A shard may have far more groups than one of its batches, so only those are kept."""
        terms = [
            GroupTerms(number in self.needs_all, self.needs_all.get(number, False))
            for number, _, _ in groups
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

    def _count_the_alone(
        self,
        comparison: ComparedBatch,
        groups: list[Group],
        agreement: Agreement,
        tally: TargetTally,
    ) -> None:
        pairs = comparison.pairs
        is_seen = ~pairs["is_silent"].to_numpy()
        is_seen[list(comparison.faults)] = False
        for name in self.groups.labels:
            tally.lacking[name] += int((is_seen & label_of(pairs, name).is_null().to_numpy()).sum())
        has_group = np.take([group != NO_GROUP for group in groups], pairs[GROUP])
        tally.in_small_groups += int((is_seen & has_group & ~agreement.have_targets(pairs)).sum())
