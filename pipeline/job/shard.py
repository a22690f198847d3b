"""The rows that one comparison adds to each of the report's tables.

Compares one shard and writes its files, wherever it runs. Doing so twice does no harm.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Ints, encode
from pipeline.engine.columns import children
from pipeline.engine.compare import ComparedBatch
from pipeline.engine.frames import codes_of
from pipeline.job.counts import PairTally
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally, Outcome
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.report.format import NEAR_LIMIT
from pipeline.report.stores.store import Draft
from pipeline.report.tables import (
    DOCUMENTS,
    EXPECTATIONS_MET,
    LEAVES,
    PATHS,
    REJECTS,
    SEVERITIES,
    STATUS_NAMES,
    TABLES,
    Status,
    Table,
)
from pipeline.report.writer import TableWriter
from pipeline.rules.book import rulebook_of
from pipeline.secrets.labels import LabelSecrecy
from pipeline.targets.source import TargetSource

RowMaker = Callable[[ComparedBatch], pa.Table]

_ROW_MAKERS: dict[Table, RowMaker] = {}
_IS_WORTH_A_LOOK = (pl.col("status") != "in_tolerance") | (
    (pl.col("allowed") > 0) & (pl.col("delta").abs() >= NEAR_LIMIT * pl.col("allowed"))
)


def tables_of(comparison: ComparedBatch, *, only_deviations: bool = False) -> dict[Table, pa.Table]:
    """`only_deviations` thins `leaves` alone, so that every count stays whole.

    The history has to tell a value that meets its expectation from one that is no longer reported.
    """
    rows, kept = comparison.rows, comparison
    if only_deviations:
        kept = replace(comparison, rows=rows.filter(_IS_WORTH_A_LOOK))
    tables = {
        table: rows_of(kept if table is LEAVES else comparison)
        for table, rows_of in _ROW_MAKERS.items()
    }
    if only_deviations and rows["expected"].count():
        has_met = pl.col("expected").is_not_null() & pl.col("observed_type").is_not_null()
        met = rows.filter(has_met, ~_IS_WORTH_A_LOOK.fill_null(False))
        tables[EXPECTATIONS_MET] = _leaves(replace(comparison, rows=met))
    return tables


def documents_without_records(devices: pa.Table) -> pa.Table:
    """Takes the `doc_id` and `labels` of devices that only an inventory knows."""
    same = {
        **dict.fromkeys((*STATUS_NAMES, "deviations", "waived"), 0),
        "conforms": False,
        "own_rules": False,
        "presence": "silent",
        "severity": None,
    }
    for name, value in same.items():
        devices = devices.append_column(name, pa.repeat(value, len(devices)))
    return devices


def without_empty_labels(rejects: pa.Table) -> pa.Table:
    """A reject of which no label could be read has NULL, as it may well have some."""
    labels = pa.concat_arrays(rejects["labels"].chunks or [pa.nulls(0, rejects["labels"].type)])
    has_none = children(labels)[1] == 0
    known = labels.take(pa.array(np.arange(len(labels)), mask=has_none))
    return rejects.set_column(rejects.schema.get_field_index("labels"), "labels", known)


def _rows_of(table: Table) -> Callable[[RowMaker], RowMaker]:
    return lambda maker: _ROW_MAKERS.setdefault(table, maker)


@_rows_of(LEAVES)
def _leaves(comparison: ComparedBatch) -> pa.Table:
    rows = comparison.rows
    path, used = encode(codes_of(rows["path"]))
    special = {
        "doc_id": _dictionary(rows["pair"].to_arrow(), comparison.pairs["doc_id"].combine_chunks()),
        "path": _dictionary(pa.array(path), comparison.paths.take(used)),
    }
    names = (column.name for column in LEAVES.columns)
    return pa.table(
        {name: special[name] if name in special else _arrow(rows[name]) for name in names}
    )


@_rows_of(DOCUMENTS)
def _documents(comparison: ComparedBatch) -> pa.Table:
    pairs = comparison.pairs
    counts = _counts(comparison.rows, "pair", len(pairs))
    columns: dict[str, Any] = {
        "doc_id": pairs["doc_id"],
        "conforms": (counts["deviations"] == 0) & (comparison.presence == "compared").to_numpy(),
        "own_rules": pairs["options"].is_valid(),
        "labels": pairs["labels"],
        "presence": comparison.presence.to_arrow(),
        **_severity_and_waived(comparison.rows, len(pairs)),
    }
    is_reject = np.isin(np.arange(len(pairs)), list(comparison.faults))
    return pa.table(columns | counts).filter(~is_reject)


@_rows_of(PATHS)
def _paths(comparison: ComparedBatch) -> pa.Table:
    rows, paths = comparison.rows, len(comparison.paths)
    counts, deviations = _counts(rows, "path", paths), rows["pair", "path"].filter(rows["deviates"])
    is_judged = (comparison.presence == "compared")[deviations["pair"]]
    counts["drift"] = np.bincount(codes_of(deviations["path"].filter(is_judged)), minlength=paths)
    has_rows = sum(counts[name] for name in STATUS_NAMES) > 0
    return pa.table({"path": comparison.paths, **counts}).filter(has_rows)


@_rows_of(REJECTS)
def _rejects(comparison: ComparedBatch) -> pa.Table:
    """With each fault's `cause`, by which the run counts them. The writer leaves it out."""
    pairs = sorted(comparison.faults)
    rejects = comparison.pairs.select(["source", "record", "doc_id", "labels"])
    rejects = rejects.take(pa.array(pairs, pa.int64()))
    for name in ("reason", "message", "cause"):
        texts = [getattr(comparison.faults[pair], name) for pair in pairs]
        rejects = rejects.append_column(name, pa.array(texts, pa.string()))
    return rejects


def _counts(rows: pl.DataFrame, owner: str, owners: int) -> dict[str, Ints]:
    """Counts each status, and the deviations, for each pair or each path.

    >>> from pipeline.engine.frames import STATUS
    >>> status = pl.Series(["in_tolerance", "type_mismatch", "in_tolerance"], dtype=STATUS)
    >>> rows = pl.DataFrame({"pair": [0, 0, 1], "status": status, "deviates": [False, True, False]})
    >>> {name: n.tolist() for name, n in _counts(rows, "pair", 2).items() if n.any()}
    {'in_tolerance': [1, 1], 'type_mismatch': [1, 0], 'deviations': [1, 0]}
    """
    # Most rows are in tolerance, so those are counted as what the others leave over.
    of_row, status = (codes_of(rows[name]) for name in (owner, "status"))
    others = np.flatnonzero(status != Status.IN_TOLERANCE.value)
    cell = of_row[others] * np.int64(len(Status)) + status[others]
    by_status = np.bincount(cell, minlength=owners * len(Status)).reshape(owners, len(Status)).T
    by_status[Status.IN_TOLERANCE] = np.bincount(of_row, minlength=owners) - by_status.sum(0)
    deviations = np.bincount(rows[owner].to_physical().filter(rows["deviates"]), minlength=owners)
    return dict(zip(STATUS_NAMES, by_status, strict=True), deviations=deviations)


def _severity_and_waived(rows: pl.DataFrame, pairs: int) -> dict[str, Any]:
    """For each pair: the worst severity of its deviations, and how many rows were waived."""
    deviations = rows["pair", "severity"].filter(rows["deviates"])
    pair, severity = deviations["pair"].to_numpy(), codes_of(deviations["severity"])
    worst = np.full(pairs, -1, np.int8)
    np.maximum.at(worst, pair, severity.astype(np.int8))
    waived = rows["pair"].filter(rows["waiver"].is_not_null())
    return {
        "severity": pa.array(SEVERITIES).take(pa.array(worst, mask=worst < 0)),
        "waived": np.bincount(waived, minlength=pairs),
    }


def _arrow(column: pl.Series) -> pa.Array:
    if column.dtype == pl.Enum and not column.count():
        return _dictionary(pa.nulls(len(column), pa.int32()), pa.nulls(0, pa.large_string()))
    array = column.to_arrow(compat_level=pl.CompatLevel.newest())
    return _dictionary(array.indices, array.dictionary) if column.dtype == pl.Enum else array


def _dictionary(codes: pa.Array, words: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(
        codes.cast(pa.int32(), safe=False), words.cast(pa.large_string()), safe=False
    )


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
