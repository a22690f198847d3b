"""Compares one batch of pairs: reshape, explode, join, judge. Every caller comes through here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import repeat
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import Bools
from pipeline.engine.batch_rules import BatchRules, overrides_of
from pipeline.engine.explode.agreed import AgreedTargets
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.table import DEFAULT_OPTIONS, ExplodeOptions, LongTable, explode
from pipeline.engine.frames import MAX_BATCH_ROWS, check_size, run_in_partitions
from pipeline.engine.join import join
from pipeline.engine.judge.verdicts import JudgedBatch, judge, presence_of
from pipeline.engine.reshape.batch import ReshapedBatch, reshape
from pipeline.rules.book import Rulebook
from pipeline.syntax.values import EMPTY_DOCUMENT


@dataclass(frozen=True)
class ComparedBatch(JudgedBatch):
    pairs: pa.Table
    reshaped: ReshapedBatch
    presence: pl.Series
    """For each pair: `compared`, or why it is not judged."""


class _Exploded(NamedTuple):
    rules: BatchRules
    reshaped: ReshapedBatch
    table: LongTable


def compare(
    batch: pa.Table,
    book: Rulebook,
    run_date: date,
    extra: ExplodeOptions | AgreedTargets = DEFAULT_OPTIONS,
) -> Iterator[ComparedBatch]:
    """Compares a batch that has a row for each pair: `target`, `observed`, `labels`, `options`.

    An `AgreedTargets` replaces the targets, which then have to be empty.
    """
    return run_in_partitions(batch, lambda pairs: _compare(pairs, book, run_date, extra))


def _compare(
    pairs: pa.Table, book: Rulebook, run_date: date, extra: ExplodeOptions | AgreedTargets
) -> ComparedBatch:
    rules, reshaped, table = reshape_and_explode(pairs, book, extra)
    judged = judge(join(table), table, pairs, rules, run_date)
    if isinstance(extra, AgreedTargets):
        judged = replace(judged, is_targeted=judged.is_targeted & extra.have_targets(pairs))
    presence = presence_of(pairs, judged.is_targeted, _is_observed_empty(reshaped, table.documents))
    return ComparedBatch(**vars(judged), pairs=pairs, reshaped=reshaped, presence=presence)


def reshape_and_explode(
    pairs: pa.Table, book: Rulebook, extra: ExplodeOptions | AgreedTargets = DEFAULT_OPTIONS
) -> _Exploded:
    """Call it through `run_in_partitions`, as the batch may be too large."""
    options = extra.explode_options(pairs) if isinstance(extra, AgreedTargets) else extra
    overrides = overrides_of(pairs, book)
    is_silent = pairs["is_silent"].to_pylist() if book.depends_on_silence else repeat(False)
    rules = BatchRules(book, zip(overrides, pairs["options"].to_pylist(), is_silent, strict=False))
    check_size(rules.count_required_rows(), MAX_BATCH_ROWS, len(pairs))
    reshaped = reshape(pairs, rules)
    table = explode(reshaped.target, reshaped.observed, rules, options)
    table = replace(
        table, errors=table.errors | reshaped.errors, effects=[*reshaped.effects, *table.effects]
    )
    if isinstance(extra, AgreedTargets):
        table = extra.fill_targets(table, pairs)
    return _Exploded(rules, reshaped, table)


def _is_observed_empty(reshaped: ReshapedBatch, documents: Documents) -> Bools:
    is_empty = pc.match_substring_regex(documents.shapes, EMPTY_DOCUMENT)
    of_pair: Bools = np.asarray(is_empty).take(documents.shape[documents.pairs :])
    of_pair[list(reshaped.emptied)] = False
    return of_pair
