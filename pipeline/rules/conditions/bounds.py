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
from pipeline.rules.checks.numbers import Numbers, as_double, within_range
from pipeline.rules.checks.numeric_strings import is_numeric
from pipeline.rules.conditions.condition import FROM_TARGET, Condition
from pipeline.rules.values import Entry, Listed, Strict, exact

_NO_TOLERANCE = Numbers(None, Decimal(0), Decimal(0))


def _bound(value: object) -> object:
    if isinstance(value, str) and value != FROM_TARGET:
        raise ValueError("expected a number without quotes, or target")
    return value if isinstance(value, str) else exact(value)


_Bound = Annotated[
    Decimal | Literal["target"],
    BeforeValidator(_bound),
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
    columns: ClassVar = {"low": pl.String, "high": pl.String}

    low: str | None
    high: str | None

    @classmethod
    def of(cls, entry: Members, options: Strict, lists: Collection[Listed]) -> "Bounds":
        low, high = (
            f"{one:f}" if isinstance(one, Decimal) else one for one in (entry.min, entry.max)
        )
        return (NumericBounds if Listed.NUMERIC in lists else Bounds)(entry.field, low, high)

    @property
    def words(self) -> str:
        bounds = {">=": self.low, "<=": self.high}
        return " and ".join(f"{sign} {bound}" for sign, bound in bounds.items() if bound)

    @property
    def uses_target(self) -> bool:
        return FROM_TARGET in (self.low, self.high)

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        value, low, high = pl.col("value"), pl.col("low"), pl.col("high")
        above_low = low.is_null() | (value > as_double(low)) | (low == OBSERVED)
        below_high = high.is_null() | (value < as_double(high)) | (high == OBSERVED)
        crossed = (
            pl.when(value < as_double(low))
            .then(low)
            .when(above_low & (value > as_double(high)))
            .then(high)
        )
        rows = rows.with_columns(
            low=pl.when(low == FROM_TARGET).then(TARGET).otherwise(low),
            high=pl.when(high == FROM_TARGET).then(TARGET).otherwise(high),
            value=as_double(OBSERVED),
        ).with_columns(is_inside=(above_low & below_high & value.is_not_nan()).fill_null(False))
        # The distance is that between two numbers that have to be equal, of which one is the bound.
        # Where it is not clear that one was crossed, a NaN in its place sends the row to `settle`.
        others = rows.filter(~pl.col("is_inside")).with_columns(
            real_target=TARGET, target_value=crossed.fill_null("NaN"), floor=0.0, ratio=0.0
        )
        judged = [
            rows.filter("is_inside").with_columns(agrees=True, delta=None),
            Numbers.judge(others).with_columns(target_value="real_target"),
        ]
        return pl.concat(judged, how="diagonal_relaxed").with_columns(allowed=None)

    def settle(self, target: str, observed: str) -> Verdict:
        if observed == "NaN":
            return Verdict(agrees=False)
        for bound, is_beyond in ((self.low, operator.lt), (self.high, operator.gt)):
            text = target if bound == FROM_TARGET else bound
            if text and is_beyond(within_range(observed), within_range(text)):
                return Verdict(False, _NO_TOLERANCE.settle(text, observed).delta)
        return Verdict(agrees=True)


class NumericBounds(Bounds, frozen=True):
    """The same under `numeric_strings`. A string that holds no number stays a `type_mismatch`."""

    takes = is_numeric("observed")
    target_fits = is_numeric("target") & (TARGET != "NaN")
