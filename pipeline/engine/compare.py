"""Compares one batch of pairs: explode, join, judge. Every caller comes through here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import SIDES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.cutting import cut_documents
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.paths import PathsTooLargeError
from pipeline.engine.explode.table import LongTable, explode
from pipeline.engine.join import join
from pipeline.engine.judge.checking import check_values
from pipeline.engine.judge.conformance import Context, decide, presence_of
from pipeline.engine.judge.rows import rows_to_judge
from pipeline.rules.book import Rulebook
from pipeline.rules.usage import Usage


@dataclass(frozen=True)
class Comparison:
    pairs: pa.Table
    rows: pl.DataFrame
    """The columns of `leaves`, but for `doc_id`: `pair` is a position in `pairs`."""
    paths: pa.Array
    """The words of the enum `path`."""
    has_target_leaf: Flags
    presence: pl.Series
    faults: dict[int, RecordError]
    """The pairs that turned out to be rejects. They have no rows."""
    refusals: Counter[int]
    usage: Usage


def compare(batch: pa.Table, book: Rulebook, run_date: date) -> Iterator[Comparison]:
    """`batch` has a row for each pair, with its `target`, `observed`, `labels` and `options`."""
    for pairs, rules, table in exploded(batch, book):
        joined = join(table)
        rows = rows_to_judge(joined, table, rules)
        checked = check_values(rows, rules.usage)
        faults = checked.faults | table.faults | rules.faults
        sound = (
            checked.frame.filter(~pl.col("pair").is_in(list(faults))) if faults else checked.frame
        )
        decided = decide(sound, Context(pairs, run_date))
        yield Comparison(
            pairs=pairs,
            rows=decided.frame,
            paths=table.paths,
            has_target_leaf=rows.has_target_leaf,
            presence=presence_of(pairs, rows.has_target_leaf),
            faults=faults,
            refusals=decided.refusals,
            usage=rules.usage,
        )


def exploded(batch: pa.Table, book: Rulebook) -> Iterator[tuple[pa.Table, BatchRules, LongTable]]:
    """Yields the batch with its long table; or parts of it, if all its paths are too large."""
    if not len(batch):
        return
    labels = batch["labels"].to_pylist() if book.rules.overrides else [()] * len(batch)
    rules = BatchRules(book, list(map(tuple, labels)), batch["options"].to_pylist())
    try:
        table = explode(_cut(batch), rules)
    except PathsTooLargeError:
        table = None
    if table is None:
        yield from exploded(batch[: len(batch) // 2], book)
        yield from exploded(batch[len(batch) // 2 :], book)
    else:
        yield batch, rules, table


def _cut(batch: pa.Table) -> Documents:
    sides = (batch[side] for side in SIDES)
    return cut_documents(
        *(one.chunk(0) if one.num_chunks == 1 else one.combine_chunks() for one in sides)
    )
