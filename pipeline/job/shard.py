"""Compares one shard, and writes its rows of each report table. A retry does no harm."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Ints, encode
from pipeline.engine.columns import flatten_lists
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
from pipeline.rules.files import unpack_rulebook
from pipeline.secrets.labels import LabelSecrecy
from pipeline.targets.source import TargetSource

_IS_NOTABLE = (pl.col("status") != "in_tolerance") | (
    (pl.col("allowed") > 0) & (pl.col("delta").abs() >= NEAR_LIMIT * pl.col("allowed"))
)
"""The leaves that `--only-deviations` keeps: all but those well within tolerance."""


@dataclass(frozen=True)
class ShardTask:
    shard: Shard
    draft: Draft
    rules: bytes
    """The result of `pack_rules`."""
    layout: Layout
    only_deviations: bool
    targets: TargetSource


class ShardResult(NamedTuple):
    tables: list[Table]
    """The tables that the shard had rows for."""
    records: FeedTally
    pairs: PairTally


def compare_shard(task: ShardTask) -> ShardResult:
    draft, book, records, pairs = task.draft, unpack_rulebook(task.rules), FeedTally(), PairTally()
    has_feeds = task.shard.file.feed != "pairs"
    labels = LabelSecrecy(book.secrets, vars(task.layout), has_feeds=has_feeds)
    with ExitStack() as stack:
        files = {table: draft.shard_file(table, task.shard.number) for table in TABLES}
        writers = {table: stack.enter_context(TableWriter(table, files[table])) for table in TABLES}

        def reject(rows: pa.Table) -> None:
            masked = labels.mask(rows, pairs.secret_labels, are_bad=True)
            writers[REJECTS].write(_nullify_empty_labels(masked))
            records.count_rejects(rows)
            pairs.note_labels(rows)

        for batch, rejects in open_shard(task.shard, records):
            reject(rejects)
            task.targets.note_uncompared(rejects, pairs.targets)
            for comparison in task.targets.compare(batch, book, draft.run_date, pairs.targets):
                masked = labels.mask(comparison.pairs, pairs.secret_labels)
                tables = build_tables(replace(comparison, pairs=masked), task.only_deviations)
                reject(tables.pop(REJECTS))
                for table, rows in tables.items():
                    writers[table].write(rows)
                pairs.count(comparison, tables[DOCUMENTS])
                records.outcomes[Outcome.COMPARED] -= len(comparison.errors)
    return ShardResult([table for table in TABLES if writers[table].is_open], records, pairs)


def build_tables(comparison: ComparedBatch, only_deviations: bool = False) -> dict[Table, pa.Table]:
    """Returns a batch's rows of each table. `only_deviations` filters `leaves`, but no count."""
    rows, kept = comparison.rows, comparison
    if only_deviations:
        kept = replace(comparison, rows=rows.filter(_IS_NOTABLE))
    tables = {
        LEAVES: _build_leaves(kept),
        DOCUMENTS: _build_documents(comparison),
        PATHS: _build_paths(comparison),
        REJECTS: _build_rejects(comparison),
    }
    if only_deviations and rows["expected"].count():
        # The history has to tell a value that meets its expectation from one that is gone.
        has_met = pl.col("expected").is_not_null() & pl.col("observed_type").is_not_null()
        met = rows.filter(has_met, ~_IS_NOTABLE.fill_null(False))
        tables[EXPECTATIONS_MET] = _build_leaves(replace(comparison, rows=met))
    return tables


def build_silent_documents(devices: pa.Table) -> pa.Table:
    """Returns `documents` rows, given the `doc_id` and `labels` of devices with no record."""
    constants = {
        **dict.fromkeys((*STATUS_NAMES, "deviations", "waived"), 0),
        "conforms": False,
        "own_rules": False,
        "presence": "silent",
        "severity": None,
    }
    for name, value in constants.items():
        devices = devices.append_column(name, pa.repeat(value, len(devices)))
    return devices


def _nullify_empty_labels(rejects: pa.Table) -> pa.Table:
    """Turns empty labels into NULL, as a reject may have labels that could not be read."""
    labels = pa.concat_arrays(rejects["labels"].chunks or [pa.nulls(0, rejects["labels"].type)])
    has_none = flatten_lists(labels)[1] == 0
    known = labels.take(pa.array(np.arange(len(labels)), mask=has_none))
    return rejects.set_column(rejects.schema.get_field_index("labels"), "labels", known)


def _build_leaves(comparison: ComparedBatch) -> pa.Table:
    rows = comparison.rows
    path, used = encode(codes_of(rows["path"]))
    special = {
        "doc_id": _dictionary(rows["pair"].to_arrow(), comparison.pairs["doc_id"].combine_chunks()),
        "path": _dictionary(pa.array(path), comparison.paths.take(used)),
    }
    names = (column.name for column in LEAVES.columns)
    return pa.table(
        {name: special[name] if name in special else _to_arrow(rows[name]) for name in names}
    )


def _build_documents(comparison: ComparedBatch) -> pa.Table:
    pairs = comparison.pairs
    counts = _count_statuses(comparison.rows, "pair", len(pairs))
    columns: dict[str, Any] = {
        "doc_id": pairs["doc_id"],
        "conforms": (counts["deviations"] == 0) & (comparison.presence == "compared").to_numpy(),
        "own_rules": pairs["options"].is_valid(),
        "labels": pairs["labels"],
        "presence": comparison.presence.to_arrow(),
        **_severity_and_waived(comparison.rows, len(pairs)),
    }
    is_reject = np.isin(np.arange(len(pairs)), list(comparison.errors))
    return pa.table(columns | counts).filter(~is_reject)


def _build_paths(comparison: ComparedBatch) -> pa.Table:
    rows, paths = comparison.rows, len(comparison.paths)
    counts = _count_statuses(rows, "path", paths)
    deviations = rows["pair", "path"].filter(rows["deviates"])
    is_judged = (comparison.presence == "compared")[deviations["pair"]]
    counts["drift"] = np.bincount(codes_of(deviations["path"].filter(is_judged)), minlength=paths)
    has_rows = sum(counts[name] for name in STATUS_NAMES) > 0
    return pa.table({"path": comparison.paths, **counts}).filter(has_rows)


def _build_rejects(comparison: ComparedBatch) -> pa.Table:
    """Returns `rejects` rows with an extra `cause`, which is counted but not written."""
    pairs = sorted(comparison.errors)
    rejects = comparison.pairs.select(["source", "record", "doc_id", "labels"])
    rejects = rejects.take(pa.array(pairs, pa.int64()))
    for name in ("reason", "message", "cause"):
        texts = [getattr(comparison.errors[pair], name) for pair in pairs]
        rejects = rejects.append_column(name, pa.array(texts, pa.string()))
    return rejects


def _count_statuses(rows: pl.DataFrame, key: str, size: int) -> dict[str, Ints]:
    """Counts each status, and the deviations, for each of `size` pairs or paths.

    >>> from pipeline.engine.frames import STATUS
    >>> status = pl.Series(["in_tolerance", "type_mismatch", "in_tolerance"], dtype=STATUS)
    >>> rows = pl.DataFrame({"pair": [0, 0, 1], "status": status, "deviates": [False, True, False]})
    >>> counts = _count_statuses(rows, "pair", 2)
    >>> {name: n.tolist() for name, n in counts.items() if n.any()}
    {'in_tolerance': [1, 1], 'type_mismatch': [1, 0], 'deviations': [1, 0]}
    """
    # Most rows are in tolerance, so those are counted by subtracting the others from the total.
    of_row, status = (codes_of(rows[name]) for name in (key, "status"))
    others = np.flatnonzero(status != Status.IN_TOLERANCE.value)
    cell = of_row[others] * np.int64(len(Status)) + status[others]
    by_status = np.bincount(cell, minlength=size * len(Status)).reshape(size, len(Status)).T
    by_status[Status.IN_TOLERANCE] = np.bincount(of_row, minlength=size) - by_status.sum(0)
    deviations = np.bincount(rows[key].to_physical().filter(rows["deviates"]), minlength=size)
    return dict(zip(STATUS_NAMES, by_status, strict=True), deviations=deviations)


def _severity_and_waived(rows: pl.DataFrame, pairs: int) -> dict[str, Any]:
    """Returns the worst severity and the number of waived rows of each pair."""
    deviations = rows["pair", "severity"].filter(rows["deviates"])
    pair, severity = deviations["pair"].to_numpy(), codes_of(deviations["severity"])
    worst = np.full(pairs, -1, np.int8)
    np.maximum.at(worst, pair, severity.astype(np.int8))
    waived = rows["pair"].filter(rows["waiver"].is_not_null())
    return {
        "severity": pa.array(SEVERITIES).take(pa.array(worst, mask=worst < 0)),
        "waived": np.bincount(waived, minlength=pairs),
    }


def _to_arrow(column: pl.Series) -> pa.Array:
    if column.dtype == pl.Enum and not column.count():
        return _dictionary(pa.nulls(len(column), pa.int32()), pa.nulls(0, pa.large_string()))
    array = column.to_arrow(compat_level=pl.CompatLevel.newest())
    return _dictionary(array.indices, array.dictionary) if column.dtype == pl.Enum else array


def _dictionary(codes: pa.Array, categories: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(
        codes.cast(pa.int32(), safe=False), categories.cast(pa.large_string()), safe=False
    )
