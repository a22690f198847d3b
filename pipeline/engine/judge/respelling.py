"""Gives rows the values that are compared, under `rewrites` and `compare_as`.

The checks then judge `1h` and `60m` as the numbers 3600 and 3600, and know nothing of durations.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from pipeline.engine.arrays import encode_objects
from pipeline.engine.frames import TYPE, overwrite_rows
from pipeline.report.tables import SIDES
from pipeline.rules.effects import Effect, chosen_and_applied
from pipeline.rules.meanings import ValueKind
from pipeline.rules.ruleset import Rule
from pipeline.rules.spellings import AS_WRITTEN, Spelling

_NOT_FINITE = ["NaN", "Infinity", "-Infinity"]


def respell(rows: pl.DataFrame, rules: Sequence[Rule]) -> tuple[pl.DataFrame, list[Effect]]:
    """Respells both sides. `compare_as` needs both to be readable, except under a condition."""
    updates, effects = [], []
    for spelling, has_condition, row in _group_by_spelling(rows, rules):
        sides = []
        for side in SIDES:
            values, rewrite_effects = _rewrite(_select_side(rows, side)[row], spelling)
            sides.append(values)
            effects += rewrite_effects
        status = rows["status"][row]
        if (kind := spelling.kind) and spelling.compare_as:
            # Most values are written alike, and only numbers then have a `delta` to work out.
            is_wanted = ~_are_equal_strings(*sides) | (kind.compares_as == "number")
            target, observed = meanings = [_read_meanings(side, kind, is_wanted) for side in sides]
            is_read = observed.is_not_null() & (target.is_not_null() | has_condition)
            read = int(is_read.sum()) or _can_read_any(pl.concat(sides), kind)
            effects += chosen_and_applied(spelling.compare_as, len(row), read)
            if not has_condition:
                meanings = [meaning.set(~is_read, None) for meaning in meanings]
            sides = [_use_meanings(*both, kind) for both in zip(sides, meanings, strict=True)]
            status = status.set(is_read, "in_tolerance")
        target_side, observed_side = map(_prefix_columns, sides, SIDES)
        updates.append(target_side.with_columns(*observed_side, status, row))
    return overwrite_rows(rows, updates), effects


def respell_side(rows: pl.DataFrame, side: str, rules: Sequence[Rule]) -> pl.DataFrame:
    """Respells one side by itself. Only that side's columns and `rule_id` are needed."""
    updates = []
    for spelling, _, row in _group_by_spelling(rows, rules):
        values, _ = _rewrite(_select_side(rows, side)[row], spelling)
        if kind := spelling.kind:
            meanings = _read_meanings(values, kind, values["type"].is_not_null())
            values = _use_meanings(values, meanings, kind)
        updates.append(_prefix_columns(values, side).with_columns(row))
    return overwrite_rows(rows, updates)


def _group_by_spelling(
    rows: pl.DataFrame, rules: Sequence[Rule]
) -> Iterator[tuple[Spelling, bool, pl.Series]]:
    """Yields each spelling, whether its rules have a condition, and the numbers of its rows."""
    code, cases = encode_objects((rule.spelling, bool(rule.condition)) for rule in rules)
    is_respelled = np.array([spelling != AS_WRITTEN for spelling, _ in cases], np.bool_)
    if is_respelled.any():
        rule_id = rows["rule_id"].to_numpy()
        row = np.flatnonzero(is_respelled.take(code).take(rule_id)).astype(np.uint32)
        numbered = pl.DataFrame({"case": code.take(rule_id.take(row)), "row": row})
        for (case,), group in numbered.partition_by("case", as_dict=True).items():
            yield (*cases[int(case)], group["row"])


def _select_side(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    return rows.select(type=f"{side}_type", value=f"{side}_value")


def _prefix_columns(values: pl.DataFrame, side: str) -> pl.DataFrame:
    return values.select(pl.all().name.prefix(f"{side}_"))


def _are_equal_strings(target: pl.DataFrame, observed: pl.DataFrame) -> pl.Series:
    are_strings = target["type"].eq_missing("string") & observed["type"].eq_missing("string")
    return are_strings & target["value"].eq_missing(observed["value"])


def _rewrite(values: pl.DataFrame, spelling: Spelling) -> tuple[pl.DataFrame, list[Effect]]:
    """Applies the rewrites. Each distinct string is rewritten, and counted, once."""
    if not spelling.rewrites:
        return values, []
    is_string, effects = values["type"].eq_missing("string"), []
    written = texts = values["value"].filter(is_string).unique()
    for rewrite in spelling.rewrites:
        before, texts = texts, rewrite.rewrite_strings(texts)
        effects += chosen_and_applied(rewrite, len(values), int((texts != before).sum()))
    rewritten = values["value"].replace(written, texts)
    return values.with_columns(value=rewritten.zip_with(is_string, values["value"])), effects


def _read_meanings(values: pl.DataFrame, kind: ValueKind, is_wanted: pl.Series) -> pl.Series:
    """Returns each value's meaning, or null if it has none. Each distinct value is read once."""
    result = pl.repeat(None, len(values), dtype=pl.String, eager=True)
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
        result = meanings.zip_with(is_of_type, result)
    return result


def _use_meanings(values: pl.DataFrame, meaning: pl.Series, kind: ValueKind) -> pl.DataFrame:
    type_ = pl.when(meaning.is_not_null()).then(pl.lit(kind.compares_as or "string", TYPE))
    # With a sign before it, no check takes the set `7` for a number in quotes.
    text = meaning if kind.compares_as else "=" + meaning
    return values.select(type=type_.otherwise("type"), value=pl.coalesce(text, "value"))


def _can_read_any(values: pl.DataFrame, kind: ValueKind) -> bool:
    distinct = values.drop_nulls().unique().iter_rows()
    return any(kind.meaning(type_, text) is not None for type_, text in distinct)
