"""The Python functions for data that is already in memory: frames in, frames out."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date

import polars as pl
import pyarrow as pa

from pipeline.engine import compare as engine
from pipeline.engine.frames import run_in_partitions
from pipeline.job.diagnosis import collect_warnings
from pipeline.job.manifest import Stopwatch
from pipeline.job.preflight import preflight
from pipeline.job.settings import Job
from pipeline.job.shard import build_tables
from pipeline.job.stages import write_tables
from pipeline.read.files.openers import open_python_object, require_rows
from pipeline.read.files.units import Slice
from pipeline.read.layout import Feed, Layout, check_layout
from pipeline.read.options import ArrowStream
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import NO_ID, FileRecords, SourceFile, number_records, to_batch
from pipeline.read.records.reader import RecordReader
from pipeline.report.format import date_or_today
from pipeline.report.stores.store import draft_in_memory
from pipeline.report.tables import DOCUMENTS, LEAVES, REJECTS
from pipeline.report.writer import schema_of
from pipeline.rules import RulesSource
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effects, require_secrets_found, rule_warnings
from pipeline.rules.files import load_rules
from pipeline.rules.options import MAX_FILE_FIELDS
from pipeline.support.errors import RecordError, TwindiffWarning, UsageError
from pipeline.support.formatting import escape_controls
from pipeline.support.workers import LocalWorkers
from pipeline.syntax import pointers

_MAX_ERRORS_SHOWN = 20
_LONG_TABLE = dict.fromkeys(("doc_id", "path", "value", "type"), pl.String)


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. The frames have the columns of the report's tables of these names."""

    leaves: pl.DataFrame
    documents: pl.DataFrame
    rejects: pl.DataFrame
    warnings: list[str]


def compare(
    records: ArrowStream,
    rules: RulesSource = None,
    *,
    layout: Layout | None = None,
    run_date: date | None = None,
) -> Comparison:
    """Runs the whole job on a table of records, in memory, with no report and no history.

    `records` is any object with `__arrow_c_stream__`, and the other arguments are as in a `Job`.
    A bad row becomes a row of `rejects`, and raises nothing.
    """
    require_rows(records)
    with draft_in_memory(day := date_or_today(run_date)) as draft:
        out = draft.folder.shown
        job = Job(inputs=records, out=out, rules=rules, layout=layout or Layout(), run_date=day)
        checked = preflight(job)
        workers = LocalWorkers(count=1, at_first=1, progress=None)
        tally, files = write_tables(checked, draft, workers, Stopwatch(checked.started))
        leaves, documents, rejects = (
            pl.concat(
                pl.read_parquet((draft.folder / file).read())
                for file in files
                if file.startswith(table.name)
            )
            for table in (LEAVES, DOCUMENTS, REJECTS)
        )
        return Comparison(
            leaves=leaves.sort("doc_id", maintain_order=True),
            documents=documents.sort("doc_id"),
            rejects=rejects.sort("record"),
            warnings=[
                *_untargeted_warning(tally.pairs.untargeted, tally.pairs.documents),
                *collect_warnings(checked, tally, draft),
            ],
        )


def _untargeted_warning(count: int, documents: int) -> list[str]:
    warning = f"{count:,} of {documents:,} documents have no target leaf left to judge"
    return [warning] if count else []


def compare_pairs(
    pairs: ArrowStream,
    rules: RulesSource = None,
    *,
    labels: Mapping[str, str] | None = None,
    run_date: date | None = None,
) -> pl.DataFrame:
    """Returns the `leaves` table for a frame of records, which is read like a Parquet file.

    `rules` is as in a `Job`. `labels` maps the names that its overrides and waivers use to JSON
    Pointers. Waivers and offsets such as `+30d` go by `run_date`, which is today unless given.
    There is no table of rejects, so bad rows raise a `UsageError` that names them.
    Rules that did nothing, and targets with nothing to judge, give a `TwindiffWarning`.
    """
    layout = Layout(labels=labels or {})
    check_layout(layout, has_feeds=False)
    book = Rulebook(load_rules(rules, layout.labels))
    rows, leaves = _FrameReader(pairs, layout, "pairs"), [schema_of(LEAVES).empty_table()]
    effects, untargeted, day = Effects(), 0, date_or_today(run_date)
    for batch in rows.good_batches():
        for comparison in engine.compare(batch, book, day):
            rows.reject(comparison.pairs, comparison.errors)
            by_pair = replace(comparison, rows=comparison.rows.sort("pair", maintain_order=True))
            leaves.append(build_tables(by_pair)[LEAVES].cast(schema_of(LEAVES)))
            effects += comparison.effects
            untargeted += int((~comparison.is_targeted).sum())
    rows.require_all_good()
    require_secrets_found(book.rules, effects)
    result = pl.DataFrame(pa.concat_tables(leaves)).cast({pl.Categorical: pl.String})
    texts = _untargeted_warning(untargeted, rows.count)
    texts += rule_warnings(
        book.rules, effects, lambda: result["path"].unique(), day, of_a_fleet=False
    )
    for text in texts if rows.count else ():
        warnings.warn(escape_controls(text), TwindiffWarning, stacklevel=2)
    return result


def explode_documents(documents: ArrowStream, column: str = "document") -> pl.DataFrame:
    """Returns the long table `(doc_id, path, value, type)`, with one row for each leaf.

    `column` holds the documents, as JSON text, structs or maps. Bad rows raise a `UsageError`.
    """
    book = Rulebook(load_rules({"max_fields": MAX_FILE_FIELDS}, ()))
    pointer = pointers.to_text((column,))
    rows = _FrameReader(documents, Layout(target_at=pointer, observed_at=pointer), "target")
    leaves = [pl.DataFrame(schema=_LONG_TABLE)]
    for batch in rows.good_batches():
        for pairs, table in run_in_partitions(
            batch, lambda one: (one, engine.reshape_and_explode(one, book).table)
        ):
            rows.reject(pairs, table.errors)
            leaves.append(table.with_values("target", pl.Series(pairs["doc_id"])).cast(pl.String))
    rows.require_all_good()
    return pl.concat(leaves)


class _FrameReader:
    """Reads the rows of a frame as records, and collects an error message for each bad row."""

    def __init__(self, frame: ArrowStream, layout: Layout, feed: Feed) -> None:
        self._frame, self._tally = open_python_object(frame), FeedTally()
        self._reader = RecordReader(layout, feed, self._tally)
        self._errors: list[str] = []
        self.count = 0
        """The number of rows read so far."""

    def good_batches(self) -> Iterator[pa.Table]:
        seen: set[str | None] = set()
        without_an_id: list[int] = []
        for batch in self._batches():
            for row in batch.select(["record", "doc_id", "reason", "message"]).to_pylist():
                if row["reason"]:
                    self._note_error(row["record"], row["reason"], row["message"])
                elif row["doc_id"] in seen:
                    self._note_error(row["record"], "duplicate_id", "an earlier record has this id")
                seen.add(row["doc_id"])
            without_an_id += batch["record"].filter(batch["is_numbered"]).to_pylist()
            yield batch.filter(batch["reason"].is_null())
        for row in without_an_id if self._tally.with_an_id else ():
            self._note_error(row, NO_ID.reason, NO_ID.message)

    def reject(self, pairs: pa.Table, errors: Mapping[int, RecordError]) -> None:
        for pair, error in sorted(errors.items()):
            self._note_error(pairs["record"][pair].as_py(), error.reason, error.message)

    def require_all_good(self) -> None:
        if self._errors:
            heading = f"{len(self._errors)} of the frame's rows are bad:"
            raise UsageError("\n  ".join([heading, *self._errors[:_MAX_ERRORS_SHOWN]]))

    def _note_error(self, row: int, reason: str, message: str) -> None:
        self._errors.append(f"row {row}: {reason}: {message}")

    def _batches(self) -> Iterator[pa.Table]:
        frame, reader = self._frame, self._reader
        for chunk in frame.format.read(Slice(frame), reader.wanted):
            part = FileRecords(
                SourceFile(frame.name, frame.location.shown), *reader.read_all(chunk.entries)
            )
            yield number_records(to_batch([part], chunk.sides), self.count)
            self.count += chunk.length
