"""`after` and `before`: a time lies between two bounds. The arithmetic is exact, in integers."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from typing import Annotated, Self

import polars as pl
from pydantic import BeforeValidator, Field, model_validator

from pipeline.rules.checks.check import OBSERVED
from pipeline.rules.checks.timestamps import RFC_3339, nanoseconds_of
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import Entry, PatternList, Strict
from pipeline.syntax.values import EXACT, seconds_at_offset, seconds_since_1970

_DATE_LENGTH = len("2026-03-01")
_EPOCH = date(1970, 1, 1)


def _nanoseconds(bound: str, run_date: date) -> int:
    """Returns a bound as nanoseconds since 1970."""
    if (at_offset := seconds_at_offset(bound, run_date)) is not None:
        return at_offset * 10**9
    seconds = seconds_since_1970(bound)
    if seconds is None or not (len(bound) == _DATE_LENGTH or re.fullmatch(RFC_3339, bound)):
        raise ValueError
    return math.floor(EXACT.scaleb(seconds, 9))


def _parse_bound(value: object) -> str:
    """Validates a bound, which may be text or one of TOML's own dates and times."""
    text = value.isoformat() if isinstance(value, date) else value
    if isinstance(text, str):
        with suppress(ValueError):
            _nanoseconds(text, _EPOCH)
            return text
    raise ValueError(
        "expected a date, a time with its offset such as 2026-03-01T12:00:00Z,"
        " or an offset from the run date such as +30d or -36h"
    )


_Bound = Annotated[str, BeforeValidator(_parse_bound)]


class Members(Entry):
    after: _Bound | None = Field(default=None, description="A time, a date, or as +30d or -36h.")
    before: _Bound | None = Field(default=None, description="The same, for the latest time.")

    @model_validator(mode="after")
    def _times_are_in_order(self) -> Self:
        first, last = self.after, self.before
        are_alike = first and last and (first[0] in "+-") == (last[0] in "+-")
        if are_alike and _nanoseconds(str(first), _EPOCH) > _nanoseconds(str(last), _EPOCH):
            raise ValueError("after is later than before, so no time could meet both")
        return self


class Times(Condition, frozen=True):
    members = Members
    set_by = ("after", "before")
    types = ("string",)

    after: str | None
    before: str | None

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> Self:
        return cls(entry.field, entry.after, entry.before)

    @property
    def description(self) -> str:
        bounds = {name: getattr(self, name) for name in self.set_by}
        return " and ".join(f"{name} {bound}" for name, bound in bounds.items() if bound)

    @classmethod
    def with_settings(
        cls, rows: pl.DataFrame, checks: Sequence[Self | None], run_date: date
    ) -> pl.DataFrame:
        for name in cls.set_by:
            bounds = (check and getattr(check, name) for check in checks)
            instants = [bound and _nanoseconds(bound, run_date) for bound in bounds]
            rows = rows.with_columns(pl.Series(name, instants, pl.Int128)[rows["rule_id"]])
        return rows

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        is_date = OBSERVED.str.len_bytes() == _DATE_LENGTH
        text = pl.when(is_date).then(OBSERVED + "T00:00:00Z").otherwise(OBSERVED)
        time = pl.col("time")
        is_within = time.is_between(pl.coalesce("after", time), pl.coalesce("before", time))
        return (
            rows.with_columns(time=text)
            .with_columns(time=nanoseconds_of(time))
            .with_columns(agrees=is_within.fill_null(False), delta=None, allowed=None)
        )
