"""Gives rows the values that are compared, under `rewrites` and `compare_as`.

The checks then judge `1h` and `60m` as the numbers 3600 and 3600, and know nothing of durations.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from pipeline.engine.arrays import encode_objects
from pipeline.engine.frames import TYPE, written_over
from pipeline.report.tables import SIDES
from pipeline.rules.effects import Effect, chosen_and_applied
from pipeline.rules.meanings import Kind
from pipeline.rules.ruleset import Rule
from pipeline.rules.spellings import AS_WRITTEN, Spelling

_NOT_FINITE = ["NaN", "Infinity", "-Infinity"]


def respelled(rows: pl.DataFrame, rules: Sequence[Rule]) -> tuple[pl.DataFrame, list[Effect]]:
    """Two values are read only if both can be. Under a condition, each is read by itself."""
    parts, effects = [], []
    for spelling, has_condition, row in _by_spelling(rows, rules):
        sides = []
        for side in SIDES:
            values, of_rewrites = _rewritten(_side(rows, side)[row], spelling)
            sides.append(values)
            effects += of_rewrites
        status = rows["status"][row]
        if (kind := spelling.kind) and spelling.reading:
            # Most values are written alike, and only numbers then have a `delta` to work out.
            is_wanted = ~_are_one_string(*sides) | (kind.compares_as == "number")
            target, observed = meanings = [_meanings(side, kind, is_wanted) for side in sides]
            is_read = observed.is_not_null() & (target.is_not_null() | has_condition)
            read = int(is_read.sum()) or _reads_any(pl.concat(sides), kind)
            effects += chosen_and_applied(spelling.reading, len(row), read)
            if not has_condition:
                meanings = [meaning.set(~is_read, None) for meaning in meanings]
            sides = [_as_meant(*both, kind) for both in zip(sides, meanings, strict=True)]
            status = status.set(is_read, "in_tolerance")
        target_side, observed_side = map(_of_side, sides, SIDES)
        parts.append(target_side.with_columns(*observed_side, status, row))
    return written_over(rows, parts), effects


def respelled_side(rows: pl.DataFrame, side: str, rules: Sequence[Rule]) -> pl.DataFrame:
    """The same for one side by itself. Only that side's columns and `rule_id` are needed."""
    parts = []
    for spelling, _, row in _by_spelling(rows, rules):
        values, _ = _rewritten(_side(rows, side)[row], spelling)
        if kind := spelling.kind:
            values = _as_meant(values, _meanings(values, kind, values["type"].is_not_null()), kind)
        parts.append(_of_side(values, side).with_columns(row))
    return written_over(rows, parts)


def _by_spelling(
    rows: pl.DataFrame, rules: Sequence[Rule]
) -> Iterator[tuple[Spelling, bool, pl.Series]]:
    """Yields the rows that have one spelling, and whether they have a condition."""
    code, cases = encode_objects((rule.spelling, bool(rule.condition)) for rule in rules)
    is_respelled = np.array([spelling != AS_WRITTEN for spelling, _ in cases], np.bool_)
    if is_respelled.any():
        rule_id = rows["rule_id"].to_numpy()
        row = np.flatnonzero(is_respelled.take(code).take(rule_id)).astype(np.uint32)
        found = pl.DataFrame({"case": code.take(rule_id.take(row)), "row": row})
        for (case,), some in found.partition_by("case", as_dict=True).items():
            yield (*cases[int(case)], some["row"])


def _side(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    return rows.select(type=f"{side}_type", value=f"{side}_value")


def _of_side(values: pl.DataFrame, side: str) -> pl.DataFrame:
    return values.select(pl.all().name.prefix(f"{side}_"))


def _are_one_string(target: pl.DataFrame, observed: pl.DataFrame) -> pl.Series:
    are_strings = target["type"].eq_missing("string") & observed["type"].eq_missing("string")
    return are_strings & target["value"].eq_missing(observed["value"])


def _rewritten(values: pl.DataFrame, spelling: Spelling) -> tuple[pl.DataFrame, list[Effect]]:
    """Each distinct string is rewritten, and counted, once."""
    if not spelling.rewrites:
        return values, []
    is_string, effects = values["type"].eq_missing("string"), []
    written = texts = values["value"].filter(is_string).unique()
    for rewrite in spelling.rewrites:
        before, texts = texts, rewrite.applied(texts)
        effects += chosen_and_applied(rewrite, len(values), int((texts != before).sum()))
    rewritten = values["value"].replace(written, texts)
    return values.with_columns(value=rewritten.zip_with(is_string, values["value"])), effects


def _meanings(values: pl.DataFrame, kind: Kind, is_wanted: pl.Series) -> pl.Series:
    """Null where it cannot be read. Python reads each distinct value once."""
    found = pl.repeat(None, len(values), dtype=pl.String, eager=True)
    for type_ in kind.types:
        is_of_type = (is_wanted & (values["type"] == type_)).fill_null(False)
        if type_ == kind.compares_as == "number":
            meanings, is_of_type = values["value"], is_of_type & ~values["value"].is_in(_NOT_FINITE)
        elif len(texts := values["value"].filter(is_of_type).unique()):
            read = kind.read if type_ == "string" else partial(kind.meaning, type_)
            spelled = pl.Series(list(map(read, texts.to_list())), dtype=pl.String)
            meanings = values["value"].replace_strict(texts, spelled, default=None)
        else:
            continue
        found = meanings.zip_with(is_of_type, found)
    return found


def _as_meant(values: pl.DataFrame, meaning: pl.Series, kind: Kind) -> pl.DataFrame:
    type_ = pl.when(meaning.is_not_null()).then(pl.lit(kind.compares_as or "string", TYPE))
    # With a sign before it, no check takes the set `7` for a number in quotes.
    text = meaning if kind.compares_as else "=" + meaning
    return values.select(type=type_.otherwise("type"), value=pl.coalesce(text, "value"))


def _reads_any(values: pl.DataFrame, kind: Kind) -> bool:
    distinct = values.drop_nulls().unique().iter_rows()
    return any(kind.meaning(type_, text) is not None for type_, text in distinct)
