"""`one_of`: a value equals one of a list, as two values do that are compared with no tolerance.

A value is known by its type and its text, as `number:4` or `string:eco`. Those that are written
as in the list are looked up. Others can still be equal to one, which `settle` finds out.
"""

import json
import re
from collections.abc import Collection, Sequence
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BeforeValidator, Field, WithJsonSchema

from pipeline.base.canonical import canonical_string, exact_number, plain_decimal
from pipeline.rules.checks.check import OBSERVED, Verdict
from pipeline.rules.checks.numeric_strings import JSON_NUMBER
from pipeline.rules.checks.strings import folds_case, is_ascii
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.values import FILE_ENTRIES, Entry, Listed, Strict, exact

Scalar = str | bool | Decimal | None

_VALUES_SHOWN = 20


def _scalar(value: object) -> Scalar:
    if isinstance(value, str | bool | None):
        return value
    if not isinstance(value, int | float | Decimal):
        raise ValueError("expected a string, a number, true, false or null")
    return exact(value)


_SCHEMA = WithJsonSchema({"type": ["string", "number", "boolean", "null"]})
_Scalars = Annotated[
    list[Annotated[Any, BeforeValidator(_scalar), _SCHEMA]],
    Field(min_length=1, max_length=FILE_ENTRIES),
]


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

    @classmethod
    def of(cls, entry: Members, options: Strict, lists: Collection[Listed]) -> Self:
        values, modes = entry.one_of or [], (folds_case(options, lists), Listed.NUMERIC in lists)
        listing = ", ".join(map(_as_json, values[:_VALUES_SHOWN]))
        if len(values) > _VALUES_SHOWN:
            listing += f" and {len(values) - _VALUES_SHOWN:,} more"
        allowed = frozenset(_canonical(_typed(value), *modes) for value in values)
        return cls(entry.field, allowed, *modes, listing)

    @property
    def words(self) -> str:
        return f"one of {self.listing}"

    @classmethod
    def with_settings(
        cls, rows: pl.DataFrame, checks: Sequence[Self | None], run_date: date
    ) -> pl.DataFrame:
        listed = pl.DataFrame(
            [
                (rule, value, True)
                for rule, one in enumerate(checks)
                if one
                for value in one.allowed
            ],
            {
                "rule_id": rows["rule_id"].dtype,
                "observed_value": pl.String,
                "is_listed": pl.Boolean,
            },
            orient="row",
        )
        is_strict = pl.Series(
            [bool(check and not (check.fold_case or check.is_numeric)) for check in checks]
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
        return Verdict(_canonical(observed, self.fold_case, self.is_numeric) in self.allowed)


def _as_json(value: Scalar) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def _typed(value: Scalar) -> str:
    if isinstance(value, str):
        return f"string:{value}"
    type_ = "number" if isinstance(value, Decimal) else "null" if value is None else "boolean"
    return f"{type_}:{_as_json(value)}"


def _canonical(typed: str, fold_case: bool, is_numeric: bool) -> str:
    """One spelling for all equal values.

    >>> _canonical("string:4.0", False, True), _canonical("string:Eco", True, True)
    ('number:4', 'string:eco')
    """
    type_, _, text = typed.partition(":")
    may_be_number = type_ == "number" or (type_ == "string" and is_numeric)
    if may_be_number and re.fullmatch(JSON_NUMBER, text) and exact_number(text) is not None:
        return f"number:{plain_decimal(text)}"
    return f"string:{canonical_string(text, fold_case)}" if type_ == "string" else typed
