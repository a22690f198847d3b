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

from pipeline.engine.arrays import Flags
from pipeline.engine.batch_rules import BatchRules, overrides_of
from pipeline.engine.explode.agreed import Agreement
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.table import NO_DEMANDS, Demands, LongTable, explode
from pipeline.engine.frames import MOST_ROWS, in_parts, require_room
from pipeline.engine.join import join
from pipeline.engine.judge.verdicts import Judged, judge, presence_of
from pipeline.engine.reshape.batch import Reshaped, reshape
from pipeline.rules.book import Rulebook
from pipeline.syntax.values import EMPTY_DOCUMENT


@dataclass(frozen=True)
class ComparedBatch(Judged):
    pairs: pa.Table
    reshaped: Reshaped
    presence: pl.Series
    """For each pair: `compared`, or why it is not judged."""


class Exploded(NamedTuple):
    rules: BatchRules
    reshaped: Reshaped
    table: LongTable


def compare(
    batch: pa.Table, book: Rulebook, run_date: date, extra: Demands | Agreement = NO_DEMANDS
) -> Iterator[ComparedBatch]:
    """`batch` has a row for each pair, with its `target`, `observed`, `labels` and `options`.

    An `Agreement` takes the place of the targets, which have to be empty.
    """
    return in_parts(batch, lambda pairs: _compare(pairs, book, run_date, extra))


def _compare(
    pairs: pa.Table, book: Rulebook, run_date: date, extra: Demands | Agreement
) -> ComparedBatch:
    rules, reshaped, table = exploded(pairs, book, extra)
    judged = judge(join(table), table, pairs, rules, run_date)
    if isinstance(extra, Agreement):
        judged = replace(judged, is_targeted=judged.is_targeted & extra.have_targets(pairs))
    presence = presence_of(pairs, judged.is_targeted, _observe_nothing(reshaped, table.documents))
    return ComparedBatch(**vars(judged), pairs=pairs, reshaped=reshaped, presence=presence)


def exploded(pairs: pa.Table, book: Rulebook, extra: Demands | Agreement = NO_DEMANDS) -> Exploded:
    """The first two steps. Call it through `in_parts`, as the pairs may be too many at once."""
    demands = extra.demands(pairs) if isinstance(extra, Agreement) else extra
    overrides = overrides_of(pairs, book)
    is_silent = pairs["is_silent"].to_pylist() if book.treats_silence_apart else repeat(False)
    rules = BatchRules(book, zip(overrides, pairs["options"].to_pylist(), is_silent, strict=False))
    require_room(rules.required_rows(), MOST_ROWS, len(pairs))
    reshaped = reshape(pairs, rules)
    table = explode(reshaped.target, reshaped.observed, rules, demands)
    table = replace(
        table, faults=table.faults | reshaped.faults, effects=[*reshaped.effects, *table.effects]
    )
    if isinstance(extra, Agreement):
        table = extra.laid_into(table, pairs)
    return Exploded(rules, reshaped, table)


def _observe_nothing(reshaped: Reshaped, documents: Documents) -> Flags:
    is_empty = pc.match_substring_regex(documents.shapes, EMPTY_DOCUMENT)
    of_pair: Flags = np.asarray(is_empty).take(documents.shape[documents.pairs :])
    of_pair[list(reshaped.emptied)] = False
    return of_pair
