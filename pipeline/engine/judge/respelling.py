"""Gives rows the values that are compared, under `rewrites` and `compare_as`.

The checks then judge `1h` and `60m` as the numbers 3600 and 3600, and know nothing of durations.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import encode_objects
from pipeline.base.vocabulary import SIDES
from pipeline.engine.frames import STATUS, TYPE, written_over
from pipeline.rules.meanings import Kind
from pipeline.rules.ruleset import Rule
from pipeline.rules.spellings import AS_WRITTEN, Spelling
from pipeline.rules.usage import Usage

COLUMNS = [f"{side}_{what}" for side in SIDES for what in ("type", "value")]

_NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
_TYPE, _VALUE = pl.col("type"), pl.col("value")


def respelled(rows: pl.DataFrame, rules: Sequence[Rule], usage: Usage) -> pl.DataFrame:
    """Two values are read only if both can be. Under a condition, each is read by itself."""
    parts = []
    for spelling, has_condition, row in _by_spelling(rows, rules):
        some = rows.select(*COLUMNS, "status")[row].with_columns(row=row)
        sides = [_rewritten(_side(some, side), spelling, usage) for side in SIDES]
        if (kind := spelling.kind) and spelling.reading:
            target, observed = sides
            is_open = pl.repeat(True, len(some), eager=True)
            if kind.compares_as != "number":
                # Most values are written alike, and then it is no matter what they mean.
                is_open = target["value"].ne_missing(observed["value"]) | (
                    target["type"] != "string"
                )
                is_open = is_open | (observed["type"] != "string")
            meanings = [_meanings(side, kind, is_open) for side in sides]
            is_read = [meaning.is_not_null() for meaning in meanings]
            if not has_condition:
                is_read = [is_read[0] & is_read[1]] * 2
            usage.note_spelling(spelling.reading, has_applied=_reads_any(sides, is_read, kind))
            sides = list(map(_as_meant, sides, meanings, is_read, [kind] * 2))
            is_judged = pl.lit("in_tolerance", STATUS)
            some = some.with_columns(
                pl.when(is_read[1]).then(is_judged).otherwise("status").alias("status")
            )
        named = (
            one.select(pl.all().name.prefix(f"{side}_"))
            for side, one in zip(SIDES, sides, strict=True)
        )
        parts.append(pl.concat([some.drop(COLUMNS), *named], how="horizontal"))
    return written_over(rows, parts)


def respelled_side(rows: pl.DataFrame, side: str, rules: Sequence[Rule]) -> pl.DataFrame:
    """The same for one side by itself. Only that side's columns and `rule_id` are needed."""
    parts = []
    for spelling, _, row in _by_spelling(rows, rules):
        values = _rewritten(_side(rows[row], side), spelling, Usage())
        if kind := spelling.kind:
            meaning = _meanings(values, kind, values["type"].is_not_null())
            values = _as_meant(values, meaning, meaning.is_not_null(), kind)
        parts.append(values.select(pl.all().name.prefix(f"{side}_"), row=row))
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


def _rewritten(values: pl.DataFrame, spelling: Spelling, usage: Usage) -> pl.DataFrame:
    if not spelling.rewrites:
        return values
    is_string = values["type"].eq_missing("string")
    written = texts = values["value"].filter(is_string).unique()
    for rewrite in spelling.rewrites:
        before, texts = texts, rewrite.applied(texts)
        usage.note_spelling(rewrite, has_applied=not texts.equals(before))
    rewritten = values["value"].replace(written, texts)
    return values.with_columns(value=rewritten.zip_with(is_string, values["value"]))


def _meanings(values: pl.DataFrame, kind: Kind, is_wanted: pl.Series) -> pl.Series:
    """Null where it cannot be read. Python reads each distinct value once."""
    found = pl.repeat(None, len(values), dtype=pl.String, eager=True)
    for type_ in kind.types:
        is_of_type = (is_wanted & (values["type"] == type_)).fill_null(False)
        if type_ == kind.compares_as == "number":
            meanings, is_of_type = values["value"], is_of_type & ~values["value"].is_in(_NOT_FINITE)
        elif len(texts := values["value"].filter(is_of_type).unique()):
            read = pl.Series(
                [kind.meaning(type_, text) for text in texts.to_list()], dtype=pl.String
            )
            meanings = values["value"].replace(texts, read)
        else:
            continue
        found = meanings.zip_with(is_of_type, found)
    return found


def _as_meant(
    values: pl.DataFrame, meaning: pl.Series, is_read: pl.Series, kind: Kind
) -> pl.DataFrame:
    # With a sign before it, no check takes the set `7` for a number in quotes.
    meaning = meaning if kind.compares_as else "=" + meaning
    return values.select(
        type=pl.when(is_read).then(pl.lit(kind.compares_as or "string", TYPE)).otherwise(_TYPE),
        value=pl.when(is_read).then(meaning).otherwise(_VALUE),
    )


def _reads_any(sides: list[pl.DataFrame], is_read: list[pl.Series], kind: Kind) -> bool:
    if is_read[1].any():
        return True
    values = pl.concat(sides).drop_nulls().unique().iter_rows()
    return any(kind.meaning(type_, text) is not None for type_, text in values)
