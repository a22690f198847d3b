"""Compares one batch of pairs: explode, join, judge. Every caller comes through here."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags, Ints
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import SIDES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.cutting.structs import split_structs
from pipeline.engine.explode.cutting.text import split_text
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.paths import PathsTooLargeError
from pipeline.engine.explode.table import explode
from pipeline.engine.join import join, with_values
from pipeline.engine.judge.verdicts import Judge
from pipeline.rules.book import Rulebook

_OUT_OF_RANGE = RecordError("too_large", "a compared number lies beyond the range of a double")


@dataclass(frozen=True)
class Comparison:
    records: pa.Table
    rows: pl.DataFrame
    """`pair` is a position in `records`, and `path` one in `paths`."""
    paths: pa.Array
    has_target_leaf: Flags
    faults: dict[int, RecordError]
    """The pairs that turned out to be rejects. They have no rows."""
    used_rules: set[tuple[str, str | int]]


def compare(records: pa.Table, book: Rulebook) -> Iterator[Comparison]:
    """One comparison, or several when the batch's paths would not fit in memory together."""
    if not len(records):
        return
    try:
        yield _compare(records, book)
    except PathsTooLargeError:
        yield from compare(records[: len(records) // 2], book)
        yield from compare(records[len(records) // 2 :], book)


def _compare(records: pa.Table, book: Rulebook) -> Comparison:
    labels = records["labels"].to_pylist() if book.rules.overrides else [()] * len(records)
    rules = BatchRules(book, list(map(tuple, labels)), records["options"].to_pylist())
    documents = _split(records)
    table = explode(documents, rules)
    plan = join(table, rules)
    judge = Judge(plan.rules)
    verdicts = judge.decide(with_values(judge.prepare(plan.rows), plan.group_of_pair, documents))

    faults = {
        **dict.fromkeys(verdicts.out_of_range, _OUT_OF_RANGE),
        **_by_pair(table.faults, table.model_of_pair),
        **_by_pair(rules.faults, rules.of_pair),
    }
    rows = verdicts.rows.filter(~pl.col("pair").is_in(list(faults))) if faults else verdicts.rows
    return Comparison(records, rows, table.paths, plan.has_target_leaf, faults, rules.used)


def _by_pair(faults: dict[int, RecordError], group_of_pair: Ints) -> dict[int, RecordError]:
    pairs = np.flatnonzero(np.isin(group_of_pair, list(faults))).tolist()
    return {pair: faults[group_of_pair[pair]] for pair in pairs}


def _split(records: pa.Table) -> Documents:
    sides = [records[side] for side in SIDES]
    sides = [side.chunk(0) if side.num_chunks == 1 else side.combine_chunks() for side in sides]
    return split_text(sides) if sides[0].type == pa.large_binary() else split_structs(sides)
