"""Judges the joined rows, step by step, and adds up what the rules did."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from itertools import chain

import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags, encode_objects
from pipeline.base.errors import RecordError
from pipeline.engine.batch_rules import BatchRules, count_members
from pipeline.engine.explode.table import LongTable, same_paths_as
from pipeline.engine.judge.checking import check_values
from pipeline.engine.judge.conformance import decide
from pipeline.engine.judge.required import required_paths
from pipeline.engine.judge.rows import rows_to_judge
from pipeline.engine.judge.secret_rows import without_secrets
from pipeline.engine.judge.waiving import waive
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, Effects, EntryCheck, Outcome
from pipeline.rules.options import ArrayNaming


@dataclass(frozen=True)
class Judged:
    rows: pl.DataFrame
    """The columns of `leaves`, but for `doc_id`: `pair` is a position in the batch."""
    paths: pa.Array
    """The words of the enum `path`."""
    is_targeted: Flags
    """For each pair: whether anything of its target, or an expectation, is left to judge."""
    faults: dict[int, RecordError]
    """The pairs that turned out to be rejects. They have no rows."""
    refusals: Counter[int]
    """How many desired properties the devices refused, by their code."""
    effects: Effects
    """What the file's rules did, in all four steps."""
    own_arrays: set[ArrayNaming]
    """The records' own entries that gave an element a name."""


def judge(
    joined: pl.DataFrame, table: LongTable, pairs: pa.Table, batch: BatchRules, run_date: date
) -> Judged:
    if required := required_paths(table, batch):
        table = table.with_paths(required.demands["path"])
        joined = joined.with_columns(same_paths_as(table.target["path"].dtype))
    rows = rows_to_judge(joined, required, table, batch)
    checked = check_values(rows.frame, rows.rules, run_date)
    faults = checked.faults | table.faults | batch.faults
    sound = checked.frame.filter(~pl.col("pair").is_in(list(faults))) if faults else checked.frame
    decided = decide(sound, rows.rules, pairs, batch)
    shown, paths, of_secrets = without_secrets(decided.frame, rows.rules, table, batch)
    leaves, of_waivers = waive(shown, rows.rules, pairs, batch, run_date)

    effects = chain(
        _of_overrides(batch), table.effects, rows.effects, checked.effects, of_secrets, of_waivers
    )
    named = (row.rule for row in table.effects if row.outcome == Outcome.APPLIED and row.count)
    return Judged(
        rows=leaves,
        paths=paths,
        is_targeted=rows.is_targeted,
        faults=faults,
        refusals=decided.refusals,
        effects=Effects(row for row in effects if _is_of_the_file(row, batch.book)),
        own_arrays={one for one in named if isinstance(one, ArrayNaming)} - batch.book.namings,
    )


def _of_overrides(batch: BatchRules) -> Iterable[Effect]:
    code, sets = encode_objects(batch.overrides)
    counts = count_members(sets, code.take(batch.of_pair))
    return (
        Effect(f"overrides[{n}]", Outcome.MATCHED_DOCUMENT, count) for n, count in counts.items()
    )


def _is_of_the_file(row: Effect, book: Rulebook) -> bool:
    """The records' own entries get no warnings, and there may be millions of them."""
    if isinstance(row.rule, ArrayNaming):
        return row.rule in book.namings
    return not isinstance(row.rule, EntryCheck) or row.rule.field in book.patterns
