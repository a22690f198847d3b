"""Two RFC 3339 timestamps agree within some seconds. The arithmetic is exact, in integers."""

from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import ClassVar, Self

import polars as pl
from pydantic import Field

from pipeline.rules.checks.check import OBSERVED, TARGET, Check, both_are
from pipeline.rules.values import Amount, Entry, PatternList, Strict
from pipeline.syntax.values import EXACT

RFC_3339 = (
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ]([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?"
    r"([Zz]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])$"
)
_MAX_SECONDS = Decimal(10**12)
"""More seconds than lie between any two timestamps."""


class Members(Entry):
    tolerance_seconds: Amount | None = Field(default=None, description="For RFC 3339 timestamps.")


class Timestamps(Check, frozen=True):
    members = Members
    set_by = ("tolerance_seconds",)
    needs = (
        "it needs two times with their offsets, as 2026-03-01T12:00:00Z;"
        " add the offset, or for a count of seconds use tolerance_abs"
    )
    takes = both_are("string")
    columns: ClassVar = {"seconds": pl.Float64, "nanoseconds": pl.Int128}

    seconds: Decimal

    @property
    def nanoseconds(self) -> int:
        return int(EXACT.scaleb(min(self.seconds, _MAX_SECONDS), 9))

    @classmethod
    def chosen(
        cls, entries: Sequence[Members], options: Strict, lists: Collection[PatternList]
    ) -> Self | None:
        for entry in entries:
            if entry.tolerance_seconds is not None:
                return cls(entry.field, entry.tolerance_seconds)
        return None

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        elapsed = pl.col("elapsed")
        return (
            rows.with_columns(elapsed=nanoseconds_of(OBSERVED) - nanoseconds_of(TARGET))
            .drop_nulls("elapsed")
            .with_columns(
                agrees=elapsed.abs() <= pl.col("nanoseconds"),
                delta=pl.format("{}e-9", elapsed).cast(pl.Float64),
                allowed="seconds",
            )
        )

    def explain(self) -> tuple[str, str]:
        return "timestamps", f"within {self.seconds} seconds, from {self.field}"


def nanoseconds_of(text: pl.Expr) -> pl.Expr:
    """Parses nanoseconds since 1970, or null. In 128 bits, as Polars' own end in the year 2262."""

    def number(start: int) -> pl.Expr:
        return text.str.slice(start, 2).cast(pl.Int64, strict=False)

    days = text.str.slice(0, 10).str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64)
    sign = pl.when(text.str.slice(-6, 1) == "-").then(-1).otherwise(1)
    offset = (sign * (number(-5) * 3600 + number(-2) * 60)).fill_null(0)
    seconds = days * 86_400 + number(11) * 3600 + number(14) * 60 + number(17) - offset
    fraction = text.str.extract(r"\.([0-9]{1,9})").str.pad_end(9, "0").cast(pl.Int64).fill_null(0)
    return pl.when(text.str.contains(RFC_3339)).then(seconds.cast(pl.Int128) * 10**9 + fraction)
