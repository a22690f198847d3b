"""Compares one shard and writes its files, wherever it runs. Doing so twice does no harm."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from pipeline.base.tables import DOCUMENTS, REJECTS, TABLES, Table
from pipeline.job.counts import PairTally
from pipeline.publish.draft import Draft
from pipeline.publish.rows import tables_of, without_empty_labels
from pipeline.publish.writer import TableWriter
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally, Outcome
from pipeline.read.pairing.shard import Shard, open_shard
from pipeline.rules.files import rulebook_of
from pipeline.secrets.labels import LabelSecrecy
from pipeline.targets.source import TargetSource


@dataclass(frozen=True)
class ShardTask:
    shard: Shard
    draft: Draft
    rules: bytes
    """As `pack_rules` gives them."""
    layout: Layout
    only_deviations: bool
    targets: TargetSource


class ShardResult(NamedTuple):
    tables: list[Table]
    """Those that the shard had rows for."""
    records: FeedTally
    pairs: PairTally


def compare_shard(task: ShardTask) -> ShardResult:
    draft, book, records, pairs = task.draft, rulebook_of(task.rules), FeedTally(), PairTally()
    labels = LabelSecrecy(
        book.secrets, vars(task.layout), has_feeds=task.shard.file.feed != "pairs"
    )
    with ExitStack() as stack:
        writers = {
            table: stack.enter_context(
                TableWriter(table, draft.shard_file(table, task.shard.number))
            )
            for table in TABLES
        }

        def reject(rows: pa.Table) -> None:
            shown = labels.mask(rows, pairs.secret_labels, are_bad=True)
            writers[REJECTS].write(without_empty_labels(shown))
            records.count_rejects(rows)
            pairs.note_labels(rows)

        for batch, rejects in open_shard(task.shard, records):
            reject(rejects)
            task.targets.note_unseen(rejects, pairs.targets)
            for comparison in task.targets.compare(batch, book, draft.run_date, pairs.targets):
                shown = labels.mask(comparison.pairs, pairs.secret_labels)
                tables = tables_of(
                    replace(comparison, pairs=shown), only_deviations=task.only_deviations
                )
                reject(tables.pop(REJECTS))
                for table, rows in tables.items():
                    writers[table].write(rows)
                pairs.count(comparison, tables[DOCUMENTS])
                records.outcomes[Outcome.COMPARED] -= len(comparison.faults)
    return ShardResult([table for table in TABLES if writers[table].is_open], records, pairs)
