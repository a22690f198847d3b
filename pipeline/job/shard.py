"""Compares one shard and writes its files, wherever it runs. Doing so twice does no harm."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.tally import Tally
from pipeline.engine.compare import Comparison, compare
from pipeline.publish.draft import Draft
from pipeline.publish.rows import COUNTS, Tables, tables_of
from pipeline.publish.writer import TableWriter
from pipeline.read.layout import Feed
from pipeline.read.pairing.batches import open_shard
from pipeline.read.pairing.shuffle import Shard
from pipeline.rules.book import Rulebook
from pipeline.rules.files import rules_from_json

_EXAMPLES_A_SHARD = 40


@dataclass(frozen=True)
class ShardTask:
    shard: Shard
    draft: Draft
    rules: str
    """In JSON, by which a worker knows the rules that it has compiled already."""
    only_deviations: bool


def compare_shard(task: ShardTask) -> tuple[list[str], Tally]:
    """Returns the tables that it had rows for."""
    shard, book, tally = task.shard, _rulebook(task.rules), Tally()
    with ExitStack() as stack:
        writers = {
            table: stack.enter_context(
                TableWriter(table, task.draft.shard_file(table, shard.number))
            )
            for table in Tables._fields
        }
        for pairs, rejects in open_shard(shard, tally):
            writers["rejects"].write(rejects)
            _count_rejects(rejects, shard.part.feed, tally)
            for comparison in compare(pairs, book):
                tables = tables_of(comparison, only_deviations=task.only_deviations)
                for writer, rows in zip(writers.values(), tables, strict=True):
                    writer.write(rows)
                _count(comparison, tables, shard.part.feed, tally)
    return [table for table, writer in writers.items() if writer.is_open], tally


@lru_cache(maxsize=1)
def _rulebook(rules: str) -> Rulebook:
    return Rulebook(rules_from_json(rules))


def _count(comparison: Comparison, tables: Tables, feed: Feed, tally: Tally) -> None:
    documents, rejected = tables.documents, list(comparison.faults)
    is_judged = comparison.has_target_leaf.copy()
    is_judged[rejected] = False
    has_both = comparison.records["has_both"].to_numpy()
    tally.counts.update({name: pc.sum(documents[name], min_count=0).as_py() for name in COUNTS})
    tally.counts.update(
        documents=len(documents),
        conforming=pc.sum(documents["conforms"], min_count=0).as_py(),
        judged=int(is_judged.sum()),
        with_both_sides=int(has_both.sum()),
        lost_targets=int(has_both[rejected].sum()),
        numbered=pc.sum(comparison.records["is_numbered"]).as_py(),
    )
    tally.outcomes[feed, "compared"] -= len(rejected)
    tally.used_rules |= comparison.used_rules
    labels = (chunk.keys.unique().to_pylist() for chunk in documents["labels"].chunks)
    tally.counts.update({f"label {name}": 1 for names in labels for name in names})
    _count_rejects(tables.rejects, feed, tally)


def _count_rejects(rejects: pa.Table, feed: Feed, tally: Tally) -> None:
    """A message's details stand in brackets at its end; what comes before them is its cause."""
    why = list(zip(rejects["reason"].to_pylist(), rejects["message"].to_pylist(), strict=True))
    for (reason, message), count in Counter(why).items():
        tally.outcomes[feed, reason] += count
        cause = feed, reason, message.partition(" (")[0]
        if cause not in tally.examples and len(tally.examples) < _EXAMPLES_A_SHARD:
            (first,) = rejects.slice(why.index((reason, message)), 1).to_pylist()
            tally.examples[cause] = "{source}:{record}: {message}".format_map(first)
        if cause in tally.examples:
            tally.causes[cause] += count
