"""The engine for data that is in memory already: frames in, frames out."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date

import polars as pl
import pyarrow as pa

from pipeline.base import pointers
from pipeline.base.errors import RecordError, TwindiffWarning, UsageError
from pipeline.base.escaping import visible
from pipeline.base.options import RulesSource
from pipeline.base.report_format import plain_date
from pipeline.base.tables import LEAVES
from pipeline.engine.batch_size import in_parts
from pipeline.engine.compare import compare, exploded
from pipeline.job.diagnosis import nothing_to_judge
from pipeline.publish.rows import tables_of
from pipeline.publish.writer import schema_of
from pipeline.read.files.arrow_rows import chunk_of
from pipeline.read.files.units import BATCH_BYTES, BATCH_RECORDS
from pipeline.read.layout import Feed, Layout, check_layout
from pipeline.read.outcomes import REJECTIONS, FeedTally, Outcome
from pipeline.read.pairing.batch import Origin, Part, numbered, to_batch
from pipeline.read.records.reader import RecordReader
from pipeline.rules.advice import idle_rules
from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.options import FILE_FIELDS
from pipeline.rules.usage import Usage

_FRAME = Origin("frame", "the frame")
_FAULTS_SHOWN = 20
_LONG_TABLE = dict.fromkeys(("doc_id", "path", "value", "type"), pl.String)


def compare_pairs(
    pairs: pl.DataFrame,
    rules: RulesSource = None,
    *,
    labels: Mapping[str, str] | None = None,
    run_date: date | None = None,
) -> pl.DataFrame:
    """The `leaves` table for a frame of records, which is read like a Parquet file.

    `rules` is as in a `Job`. `labels` maps the names that its overrides and waivers use to JSON
    Pointers. Waivers and offsets such as `+30d` go by `run_date`, which is today unless given.
    With no table of rejects to go to, bad rows raise a `UsageError` that names them.
    Rules that did nothing, and targets with nothing to judge, give a `TwindiffWarning`.
    """
    layout = Layout(labels=labels or {})
    check_layout(layout, has_feeds=False)
    book = Rulebook(load_rules(rules, layout.labels))
    rows, leaves = _Rows(pairs, layout, "pairs"), [schema_of(LEAVES).empty_table()]
    usage, untargeted, day = Usage(), 0, plain_date(run_date)
    for batch in rows.good_batches():
        for comparison in compare(batch, book, day):
            rows.reject(comparison.pairs, comparison.faults)
            by_pair = replace(comparison, rows=comparison.rows.sort("pair", maintain_order=True))
            leaves.append(tables_of(by_pair)[LEAVES].cast(schema_of(LEAVES)))
            usage += comparison.usage
            untargeted += int((~comparison.is_targeted).sum())
    rows.require_all_good()
    result = pl.DataFrame(pa.concat_tables(leaves)).cast({pl.Categorical: pl.String})
    found = [nothing_to_judge(untargeted, len(pairs))] if untargeted else []
    found += idle_rules(book.rules, usage, lambda: result["path"].unique(), day, of_a_fleet=False)
    for text in found if len(pairs) else ():
        warnings.warn(visible(text), TwindiffWarning, stacklevel=2)
    return result


def explode_documents(documents: pl.DataFrame, column: str = "document") -> pl.DataFrame:
    """The long table `(doc_id, path, value, type)`, with one row for each leaf.

    `column` holds the documents, as JSON text, structs or maps. Bad rows raise a `UsageError`.
    """
    book = Rulebook(load_rules({"max_fields": FILE_FIELDS}, ()))
    pointer = pointers.show((column,))
    rows = _Rows(documents, Layout(target_at=pointer, observed_at=pointer), "target")
    leaves = [pl.DataFrame(schema=_LONG_TABLE)]
    for batch in rows.good_batches():
        for pairs, table in in_parts(batch, lambda one: (one, exploded(one, book)[1])):
            rows.reject(pairs, table.faults)
            leaves.append(table.with_values("target", pl.Series(pairs["doc_id"])).cast(pl.String))
    rows.require_all_good()
    return pl.concat(leaves)


class _Rows:
    """Reads the rows of a frame as records, and keeps a line about each bad one."""

    def __init__(self, frame: pl.DataFrame, layout: Layout, feed: Feed) -> None:
        self._frame, self._reader = frame, RecordReader(layout, feed, FeedTally())
        self._faults: list[str] = []

    def good_batches(self) -> Iterator[pa.Table]:
        seen: set[str | None] = set()
        repeated = REJECTIONS[Outcome.REPEATED]
        for batch in self._batches():
            for row in batch.select(["record", "doc_id", "reason", "message"]).to_pylist():
                if row["reason"]:
                    self._note(row["record"], row["reason"], row["message"])
                elif row["doc_id"] in seen:
                    self._note(row["record"], repeated.reason, repeated.message)
                seen.add(row["doc_id"])
            yield batch.filter(batch["reason"].is_null())

    def reject(self, pairs: pa.Table, faults: Mapping[int, RecordError]) -> None:
        for pair, fault in sorted(faults.items()):
            self._note(pairs["record"][pair].as_py(), fault.reason, fault.message)

    def require_all_good(self) -> None:
        if self._faults:
            heading = f"{len(self._faults)} of the frame's rows are bad:"
            raise UsageError("\n  ".join([heading, *self._faults[:_FAULTS_SHOWN]]))

    def _note(self, row: int, reason: str, message: str) -> None:
        self._faults.append(f"row {row}: {reason}: {message}")

    def _batches(self) -> Iterator[pa.Table]:
        frame, reader, before = self._frame, self._reader, 0
        rows = int(BATCH_BYTES * len(frame) / max(frame.estimated_size(), 1))
        for batch in filter(len, frame.to_arrow().to_batches(min(max(rows, 1), BATCH_RECORDS))):
            chunk = chunk_of(batch, reader.wanted, _FRAME.source, keep_in_arrow=True)
            part = Part(_FRAME, *reader.read_all(chunk.entries))
            yield numbered(to_batch([part], chunk.sides), before)
            before += len(batch)
