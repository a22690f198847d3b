"""The engine for data that is in memory already: frames in, frames out."""

from collections.abc import Iterable, Iterator, Mapping

import polars as pl
import pyarrow as pa

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.tally import Tally
from pipeline.engine.compare import compare
from pipeline.publish.rows import SCHEMAS, Tables, tables_of
from pipeline.read.files.arrow_rows import chunk_of
from pipeline.read.layout import Layout, check_layout
from pipeline.read.pairing.outcomes import REJECTIONS
from pipeline.read.pairing.spill import BATCH_BYTES, BATCH_RECORDS, Origin, numbered, to_table
from pipeline.read.records.reader import RecordReader
from pipeline.rules.book import Rulebook
from pipeline.rules.files import RulesSource, load_rules
from pipeline.rules.options import FILE_FIELDS

_FRAME = Origin("frame", "the frame")
_FAULTS_SHOWN = 20


def compare_pairs(
    pairs: pl.DataFrame, rules: RulesSource = None, *, labels: Mapping[str, str] | None = None
) -> pl.DataFrame:
    """The `leaves` table for a frame of records, which is read like a Parquet file.

    `rules` is a rules file or a mapping. `labels` maps the names that its overrides use to JSON
    Pointers. With no table of rejects to go to, bad rows raise a `UsageError` that names them.
    """
    layout = Layout(labels=labels or {})
    check_layout(layout, has_feeds=False)
    book = Rulebook(load_rules(rules, layout.labels))
    return leaves_of(_compare_rows(pairs, RecordReader(layout, "pairs", Tally()), book))


def explode_documents(documents: pl.DataFrame, column: str = "document") -> pl.DataFrame:
    """The long table `(doc_id, path, value, type)`, with one row for each leaf.

    `column` holds the documents, as JSON text, structs or maps. Bad rows raise a `UsageError`.
    """
    reader = RecordReader(Layout(target_at=pointers.show((column,))), "target", Tally())
    book = Rulebook(load_rules({"max_fields": FILE_FIELDS}, ()))
    leaves = leaves_of(_compare_rows(documents, reader, book))
    return leaves.select("doc_id", "path", value="target_value", type="target_type")


def leaves_of(tables: Iterable[Tables]) -> pl.DataFrame:
    leaves = pa.concat_tables([SCHEMAS["leaves"].empty_table(), *(one.leaves for one in tables)])
    return pl.DataFrame(leaves).with_columns(pl.col(pl.Categorical).cast(pl.String))


def _compare_rows(frame: pl.DataFrame, reader: RecordReader, book: Rulebook) -> Iterator[Tables]:
    faults: list[dict[str, object]] = []
    seen: set[str | None] = set()
    for records in _records(frame, reader):
        for row in records.select(["record", "doc_id", "reason", "message"]).to_pylist():
            if row["reason"] is None and row["doc_id"] in seen:
                row |= vars(REJECTIONS["repeated"])
            seen.add(row["doc_id"])
            faults += [row] if row["reason"] else []
        for comparison in compare(records.filter(records["reason"].is_null()), book):
            tables = tables_of(comparison)
            faults += tables.rejects.to_pylist()
            yield tables
    if faults:
        lines = [
            "row {record}: {reason}: {message}".format_map(one) for one in faults[:_FAULTS_SHOWN]
        ]
        raise UsageError("\n  ".join([f"{len(faults)} of the frame's rows are bad:", *lines]))


def _records(frame: pl.DataFrame, reader: RecordReader) -> Iterator[pa.Table]:
    rows = int(BATCH_BYTES * len(frame) / max(frame.estimated_size(), 1))
    before = 0
    for batch in frame.to_arrow().to_batches(min(max(rows, 1), BATCH_RECORDS)):
        if len(batch):
            chunk = chunk_of(batch, reader.wanted, _FRAME.source, keep_structs=True)
            found = [(_FRAME, n, one) for n, entry in chunk.entries for one in reader.read(entry)]
            yield numbered(to_table(found, chunk.structs), before)
            before += len(batch)
