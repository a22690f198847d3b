"""Numbers agree within an absolute or a relative tolerance, in exact decimal arithmetic.

Doubles judge nearly all rows. Those that rounding could turn are settled in `Decimal`.

Under `numeric_strings`, a string that holds a JSON number is compared as that number.
"""

import math
from collections.abc import Collection, Sequence
from decimal import Decimal
from functools import cache
from typing import ClassVar, Self

import polars as pl
from pydantic import Field, model_validator

from pipeline.rules.checks.check import OBSERVED, TARGET, Check, Verdict, both_are, map_where
from pipeline.rules.values import Amount, Entry, PatternList, Ratio, Strict
from pipeline.support.errors import RecordError
from pipeline.syntax.values import EXACT, exact_number, plain_decimal

BEYOND_A_DOUBLE = RecordError("too_large", "a compared number lies beyond the range of a double")
JSON_NUMBER = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?$"

_ZERO = Decimal(0)
_EXACT_DIGITS = 15
"""A double tells apart all numbers of this many digits."""
_ROUNDING_MARGIN = 1e-14
"""Far more than the relative error of reading two doubles, subtracting and multiplying."""
_UNDERFLOW_MARGIN = 1e-300
_CANCELLATION = 1e-10
"""Below this share of the larger number, a difference of doubles has few correct digits."""
_MAX_SAFE_LENGTH = 300
"""With no exponent, a number of up to so many characters lies within the range of a double."""


class Members(Entry):
    tolerance_abs: Amount | None = Field(
        default=None, description="The greatest difference allowed."
    )
    tolerance_ratio: Ratio | None = Field(default=None, description="A share of the larger number.")
    min_abs: Amount | None = Field(
        default=None, description="What tolerance_ratio allows at least."
    )

    @model_validator(mode="after")
    def _min_abs_has_a_ratio(self) -> Self:
        if self.min_abs is not None and self.tolerance_ratio is None:
            raise ValueError("min_abs needs a tolerance_ratio beside it")
        return self


class Options(Strict):
    default_tolerance_ratio: Ratio = Field(
        default=_ZERO, description="Where no entry gives one.", json_schema_extra={"default": 0}
    )


class Numbers(Check, frozen=True):
    """Two numbers may differ by `max(floor, ratio * the larger magnitude)`."""

    members = Members
    set_by = ("tolerance_abs", "tolerance_ratio")
    needs = "it needs a number on both sides; for numbers in quotes, add it to numeric_strings"
    options = Options
    takes = both_are("number")
    columns: ClassVar = {"floor": pl.Float64, "ratio": pl.Float64}

    floor: Decimal
    ratio: Decimal

    @classmethod
    def chosen(
        cls, entries: Sequence[Members], options: Options, lists: Collection[PatternList]
    ) -> Self | None:
        for entry in entries:
            if entry.tolerance_abs is not None:
                return cls(entry.field, entry.tolerance_abs, _ZERO)
            if entry.tolerance_ratio is not None:
                return cls(entry.field, entry.min_abs or _ZERO, entry.tolerance_ratio)
        return cls(None, _ZERO, options.default_tolerance_ratio)

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        wanted = [*rows.collect_schema(), *Verdict._fields]
        for columns in _double_columns():
            rows = rows.with_columns_seq(**columns)
        return rows.select_seq(wanted)

    def settle(self, target: str, observed: str) -> Verdict:
        wanted, found = parse_number(target), parse_number(observed)
        if not (wanted.is_finite() and found.is_finite()):
            return Verdict(target == observed)
        delta = EXACT.subtract(found, wanted)
        larger = max(wanted.copy_abs(), found.copy_abs())
        allowed = max(self.floor, EXACT.multiply(self.ratio, larger))
        agrees = delta.copy_abs() <= allowed
        distance, limit = abs(float(delta)), float(allowed)
        if not agrees and distance <= limit:
            # Rounding to doubles must not make a failing row look as if it passed.
            distance = math.nextafter(limit, math.inf)
        return Verdict(agrees, -distance if delta < 0 else distance, limit)

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        return plain_decimals(leaves, pl.col("observed_type") == "number")

    def explain(self) -> tuple[str, str]:
        if self.ratio:
            at_least = f", or {self.floor}" if self.floor else ""
            allowance = f"within {self.ratio} of the larger{at_least}"
        else:
            allowance = f"within {self.floor}" if self.floor else "equal"
        return "numbers", f"{allowance}, from {self.field or 'default_tolerance_ratio'}"


def parse_number(text: str) -> Decimal:
    if (number := exact_number(text)) is None:
        raise BEYOND_A_DOUBLE.without_traceback()
    return number


def plain_decimals(leaves: pl.DataFrame, is_number: pl.Expr) -> pl.Series:
    """Returns the observed numbers in one spelling; null for those beyond the range of a double.

    >>> numbers = pl.DataFrame({"observed_value": ["4.50", "45e-1", "-0.0", "100", "1e999"]})
    >>> plain_decimals(numbers, pl.lit(True)).to_list()
    ['4.5', '4.5', '0', '100', None]
    """
    texts = leaves.select(pl.when(is_number).then(OBSERVED)).to_series()
    is_unusual = texts.str.contains_any(["e", "E"]) | (texts.str.len_bytes() > _MAX_SAFE_LENGTH)
    trimmed = OBSERVED.str.strip_chars_end("0").str.strip_suffix(".")
    has_fraction = OBSERVED.str.contains(".", literal=True) & ~is_unusual
    short = texts.to_frame().select(pl.when(has_fraction).then(trimmed).otherwise(OBSERVED))
    return map_where(
        short.to_series().replace("-0", "0"),
        is_unusual,
        lambda text: None if exact_number(text) is None else plain_decimal(text),
    )


@cache
def _double_columns() -> list[dict[str, pl.Expr]]:
    """Returns the columns to add in turn. Cached, as building them takes longer than a pair does.

    Short numbers, of up to 15 digits, are scaled to whole numbers and so subtract exactly: 4.15 - 4
    is 0.15 and not 0.15000000000000036.
    """
    target, observed, larger, scale = map(pl.col, ("target", "observed", "larger", "scale"))
    whole_target, whole_observed = pl.col("whole_target"), pl.col("whole_observed")
    is_short = (
        (whole_target / scale == target)
        & (whole_observed / scale == observed)
        & (pl.max_horizontal(TARGET.str.len_bytes(), OBSERVED.str.len_bytes()) <= _EXACT_DIGITS + 1)
        & (larger < 10.0**_EXACT_DIGITS)
    )
    power_of_ten = pl.when(larger < 1e6).then(1e9).when(larger < 1e12).then(1e3).otherwise(1.0)
    exact = (whole_observed - whole_target) / scale
    is_within = pl.col("delta").abs() <= pl.col("allowed")
    return [
        {"target": as_double(TARGET), "observed": as_double(OBSERVED)},
        {"larger": pl.max_horizontal(target.abs(), observed.abs())},
        # Adding zeros keeps the scale a column. Polars would turn a division by a constant
        # into a multiplication by its reciprocal, which is not exact.
        {"scale": power_of_ten + 0 * larger, "allowed": _allowed(larger)},
        {"whole_target": (target * scale).round(), "whole_observed": (observed * scale).round()},
        {"is_short": is_short},
        {"delta": pl.when("is_short").then(exact).otherwise(observed - target)},
        {"agrees": pl.when(~_is_close_call()).then(is_within)},
    ]


def _is_close_call() -> pl.Expr:
    distance, allowed, larger = pl.col("delta").abs(), pl.col("allowed"), pl.col("larger")
    is_short = pl.col("is_short")
    margin = _ROUNDING_MARGIN * (larger + allowed) + _UNDERFLOW_MARGIN
    is_on_the_line = (distance - allowed).abs() <= margin
    is_surely_equal = (TARGET == OBSERVED) | (is_short & (distance == 0))
    has_cancelled = ~is_short & (distance <= _CANCELLATION * larger)
    return (
        ~distance.is_finite()
        | _may_have_underflowed("target")
        | _may_have_underflowed("observed")
        | ((is_on_the_line | has_cancelled) & ~is_surely_equal)
    )


def as_double(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Float64, strict=False)


def _allowed(larger: pl.Expr) -> pl.Expr:
    return (pl.col("ratio") * larger.abs()).clip(lower_bound="floor")


def _may_have_underflowed(side: str) -> pl.Expr:
    return (pl.col(side) == 0) & (pl.col(f"{side}_value").str.len_bytes() >= len("1e-400"))


def is_numeric(side: str) -> pl.Expr:
    type_, value = pl.col(f"{side}_type"), pl.col(f"{side}_value")
    return (type_ == "number") | ((type_ == "string") & value.str.contains(JSON_NUMBER))


class NumericStrings(Numbers, frozen=True):
    takes = is_numeric("target") & is_numeric("observed") & ~both_are("number")

    @classmethod
    def chosen(
        cls, entries: Sequence[Members], options: Options, lists: Collection[PatternList]
    ) -> Self | None:
        return super().chosen(entries, options, lists) if PatternList.NUMERIC in lists else None

    def settle(self, target: str, observed: str) -> Verdict:
        """Lets equal texts agree even if out of range: the hash `12e4567` looks like a number."""
        if target == observed and exact_number(target) is None:
            return Verdict(agrees=True)
        return super().settle(target, observed)

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        return plain_decimals(leaves, is_numeric("observed"))

    def explain(self) -> tuple[str, str]:
        return "in quotes", "a string that holds a number is compared as that number"
