"""`min` and `max`: a number lies within two others, in exact decimal arithmetic.

Rounding to doubles keeps the order of numbers, or makes them equal. So a double that lies strictly
inside the bounds is inside, and only the others need their distance from the bound.
"""

import operator
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, ClassVar, Literal, Self

import polars as pl
from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from pipeline.rules.checks.check import OBSERVED, TARGET, Verdict
from pipeline.rules.checks.numbers import Numbers, as_double, is_numeric, parse_number
from pipeline.rules.conditions.condition import FROM_TARGET, Condition
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import Entry, PatternList, Strict, exact_decimal

_NO_TOLERANCE = Numbers(None, Decimal(0), Decimal(0))


def _parse_bound(value: object) -> object:
    if isinstance(value, str) and value != FROM_TARGET:
        raise ValueError("expected a number without quotes, or target")
    return value if isinstance(value, str) else exact_decimal(value)


_Bound = Annotated[
    Decimal | Literal["target"],
    BeforeValidator(_parse_bound),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"const": FROM_TARGET}]}),
]


class Members(Entry):
    min: _Bound | None = Field(default=None, description="The least number allowed, or target.")
    max: _Bound | None = Field(default=None, description="The greatest, or target.")

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if isinstance(self.min, Decimal) and isinstance(self.max, Decimal) and self.min > self.max:
            raise ValueError("min is above max, so no number could meet both")
        return self


class Bounds(Condition, frozen=True):
    members = Members
    set_by = ("min", "max")
    needs = "the target has no number there"
    types = ("number",)
    target_fits = (pl.col("target_type") == "number") & (TARGET != "NaN")
    columns: ClassVar = {
        "low": pl.String,
        "high": pl.String,
        "floor": pl.Float64,
        "ceiling": pl.Float64,
    }

    low: str | None
    high: str | None

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> "Bounds":
        low, high = (
            f"{bound:f}" if isinstance(bound, Decimal) else bound
            for bound in (entry.min, entry.max)
        )
        return (NumericBounds if PatternList.NUMERIC in lists else Bounds)(entry.field, low, high)

    @staticmethod
    def applicable_spelling(spelling: Spelling) -> Spelling:
        gives_numbers = spelling.kind and spelling.kind.compares_as == "number"
        return spelling if gives_numbers else Spelling(spelling.rewrites)

    @property
    def description(self) -> str:
        bounds = {">=": self.low, "<=": self.high}
        return " and ".join(f"{sign} {bound}" for sign, bound in bounds.items() if bound)

    @property
    def cell_types(self) -> Collection[str]:
        return self.types

    @property
    def uses_target(self) -> bool:
        return FROM_TARGET in (self.low, self.high)

    def without_target(self) -> Self | None:
        low, high = (None if bound == FROM_TARGET else bound for bound in (self.low, self.high))
        return type(self)(self.field, low, high) if low or high else None

    @property
    def floor(self) -> float | None:
        return None if self.low == FROM_TARGET else float(self.low or "-inf")

    @property
    def ceiling(self) -> float | None:
        return None if self.high == FROM_TARGET else float(self.high or "inf")

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        value, floor, ceiling = pl.col("value"), pl.col("floor"), pl.col("ceiling")
        is_inside = pl.all_horizontal(
            inside.fill_null(TARGET == OBSERVED) for inside in (value > floor, value < ceiling)
        )
        # Collected, as both branches below would otherwise read the numbers again.
        read = rows.with_columns(value=as_double(OBSERVED)).with_columns(
            agrees=is_inside.fill_null(False)
        )
        frame = read.collect(engine="in-memory")
        inside, others = frame.lazy().filter("agrees"), frame.lazy().filter(~pl.col("agrees"))
        judged = [inside, _with_distance(others.drop("agrees"))]
        return pl.concat(judged, how="diagonal").with_columns(allowed=None)

    def settle(self, target: str, observed: str) -> Verdict:
        if observed == "NaN":
            return Verdict(agrees=False)
        for bound, is_beyond in ((self.low, operator.lt), (self.high, operator.gt)):
            text = target if bound == FROM_TARGET else bound
            if text and is_beyond(parse_number(observed), parse_number(text)):
                return Verdict(False, _NO_TOLERANCE.settle(text, observed).delta)
        return Verdict(agrees=True)


class NumericBounds(Bounds, frozen=True):
    """Bounds under `numeric_strings`. A string that holds no number stays a `type_mismatch`."""

    takes = is_numeric("observed")
    target_fits = is_numeric("target") & (TARGET != "NaN")


def _with_distance(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Judges the rows that are not plainly inside their bounds.

    `Numbers` computes the distance, with the crossed bound as its target. Where doubles
    cannot tell that a bound was crossed, a NaN in its place leaves the row to `settle`.
    """
    value, low, high = pl.col("value"), pl.col("low"), pl.col("high")
    above_low = low.is_null() | (value > as_double(low)) | (low == OBSERVED)
    below_high = high.is_null() | (value < as_double(high)) | (high == OBSERVED)
    is_inside = (above_low & below_high & value.is_not_nan()).fill_null(False)
    crossed = pl.when(value < as_double(low)).then(low).when(above_low & (value > as_double(high)))
    rows = rows.with_columns(
        low=pl.when(low == FROM_TARGET).then(TARGET).otherwise(low),
        high=pl.when(high == FROM_TARGET).then(TARGET).otherwise(high),
    ).with_columns(
        is_inside=is_inside,
        real_target=TARGET,
        target_value=crossed.then(high).fill_null("NaN"),
        floor=0.0,
        ratio=0.0,
    )
    return Numbers.judge(rows).with_columns(
        target_value="real_target",
        agrees=pl.when("is_inside").then(True).otherwise("agrees"),
        delta=pl.when(~pl.col("is_inside")).then("delta"),
    )
