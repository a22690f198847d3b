"""`one_of`: a value equals an item of a list, as in a comparison with no tolerance.

A value is encoded as its type and text, such as `number:4` or `string:eco`. A join finds the values
that are spelled as in the list. `settle` checks the other spellings.
"""

import re
from collections.abc import Collection, Sequence
from datetime import date
from typing import Annotated, Self

import polars as pl
from pydantic import Field

from pipeline.rules.checks.check import OBSERVED, Verdict
from pipeline.rules.checks.numbers import JSON_NUMBER
from pipeline.rules.checks.strings import folds_case, is_ascii
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.meanings import ValueKind
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import (
    MAX_FILE_ENTRIES,
    AnyScalar,
    Entry,
    PatternList,
    Strict,
    as_json,
    as_leaf,
)
from pipeline.syntax.values import canonical_string, exact_number, plain_decimal

_MAX_VALUES_SHOWN = 20
_Scalars = Annotated[list[AnyScalar], Field(min_length=1, max_length=MAX_FILE_ENTRIES)]


class Members(Entry):
    one_of: _Scalars | None = Field(default=None, description="The values that are allowed.")


class OneOf(Condition, frozen=True):
    members = Members
    set_by = ("one_of",)
    also_reads = ("observed_type",)

    allowed: frozenset[str]
    fold_case: bool
    is_numeric: bool
    listing: str
    kind: ValueKind | None
    canonical: frozenset[str]
    """Under `compare_as`: the canonical form of each item that can be read."""
    unreadable: frozenset[str]
    """The items of `allowed` that `compare_as` cannot read."""

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> Self:
        values = entry.one_of or []
        modes = folds_case(options, lists), PatternList.NUMERIC in lists
        listing = ", ".join(map(as_json, values[:_MAX_VALUES_SHOWN]))
        if len(values) > _MAX_VALUES_SHOWN:
            listing += f" and {len(values) - _MAX_VALUES_SHOWN:,} more"
        types, texts = zip(*map(as_leaf, values), strict=True)
        typed = list(map("{}:{}".format, types, spelling.rewritten(texts, types)))
        read = {text: _meaning(text, spelling.kind, *modes) for text in typed}
        return cls(
            entry.field,
            frozenset(_canonical(text, *modes) for text in typed),
            *modes,
            listing,
            spelling.kind,
            frozenset(filter(None, read.values())),
            frozenset(_canonical(text, *modes) for text in typed if not read[text]),
        )

    @staticmethod
    def applicable_spelling(spelling: Spelling) -> Spelling:
        """Keeps only the rewrites. `settle` applies `compare_as`, which depends on each item."""
        return Spelling(spelling.rewrites)

    @property
    def description(self) -> str:
        return f"one of {self.listing}"

    @property
    def cell_types(self) -> Collection[str]:
        return {typed.partition(":")[0] for typed in self.allowed}

    @classmethod
    def with_settings(
        cls, rows: pl.DataFrame, checks: Sequence[Self | None], run_date: date
    ) -> pl.DataFrame:
        allowed = (check.allowed if check else () for check in checks)
        listed = pl.DataFrame(
            [(rule, value, True) for rule, values in enumerate(allowed) for value in values],
            {
                "rule_id": rows["rule_id"].dtype,
                "observed_value": pl.String,
                "is_listed": pl.Boolean,
            },
            orient="row",
        )
        is_strict = pl.Series(
            [bool(one and not (one.fold_case or one.is_numeric or one.kind)) for one in checks]
        )
        return rows.with_columns(
            observed_value=pl.format("{}:{}", "observed_type", OBSERVED.fill_null("")),
            is_strict=is_strict[rows["rule_id"]],
        ).join(listed, ["rule_id", "observed_value"], "left")

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        has_one_spelling = (
            pl.col("is_strict") & (pl.col("observed_type") != "number") & is_ascii(OBSERVED)
        )
        return rows.with_columns(
            agrees=pl.when("is_listed").then(True).when(has_one_spelling).then(False),
            target_value=pl.lit(""),
            delta=None,
            allowed=None,
        )

    def settle(self, target: str, observed: str) -> Verdict:
        modes = self.fold_case, self.is_numeric
        if meaning := _meaning(observed, self.kind, *modes):
            return Verdict(
                meaning in self.canonical or _canonical(observed, *modes) in self.unreadable
            )
        return Verdict(_canonical(observed, *modes) in self.allowed)


def _meaning(typed: str, kind: ValueKind | None, fold_case: bool, is_numeric: bool) -> str | None:
    type_, _, text = typed.partition(":")
    if kind is None or (meaning := kind.meaning(type_, text)) is None:
        return None
    return _canonical(f"{kind.compares_as}:{meaning}", fold_case, is_numeric)


def _canonical(typed: str, fold_case: bool, is_numeric: bool) -> str:
    """Returns one spelling for all equal values.

    >>> _canonical("string:4.0", False, True), _canonical("string:Eco", True, True)
    ('number:4', 'string:eco')
    """
    type_, _, text = typed.partition(":")
    may_be_number = type_ == "number" or (type_ == "string" and is_numeric)
    if may_be_number and re.fullmatch(JSON_NUMBER, text) and exact_number(text) is not None:
        return f"number:{plain_decimal(text)}"
    return f"string:{canonical_string(text, fold_case)}" if type_ == "string" else typed
