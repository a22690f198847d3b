"""`min_version`: a version is no older than another, in the order of SemVer.

Its first three numbers decide nearly all rows. Where those are equal, Python orders the rest.

>>> sorted(["2.10", "2.4.0-rc.10", "v2.4+77", "2.4-rc.9", "2.4.0.1"], key=_order)
['2.4-rc.9', '2.4.0-rc.10', 'v2.4+77', '2.4.0.1', '2.10']
"""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, ClassVar, Self

import polars as pl
from pydantic import BeforeValidator, Field, WithJsonSchema

from pipeline.rules.checks.check import OBSERVED, TARGET, Verdict
from pipeline.rules.conditions.condition import FROM_TARGET, Condition
from pipeline.rules.values import Entry, Listed, Strict, as_written

_IDENTIFIERS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_VERSION = rf"^v?[0-9]+(?:(?:\.[0-9]+)+(?:-{_IDENTIFIERS})?(?:\+{_IDENTIFIERS})?)?$"
"""A suffix needs a dot before it, or a date would be a version."""


def _version(value: object) -> str:
    """A file's `2.10` arrives with all its digits. Python's float has lost the zero."""
    if isinstance(value, str | int | Decimal):
        text = as_written(value)
        if text == FROM_TARGET or re.fullmatch(_VERSION, text):
            return text
    raise ValueError('expected a version in quotes, such as "2.4" or "2.4.0-rc.1", or target')


_Version = Annotated[str, BeforeValidator(_version), WithJsonSchema({"type": ["string", "number"]})]


class Members(Entry):
    min_version: _Version | None = Field(default=None, description="A version, or target.")


class Versions(Condition, frozen=True):
    members = Members
    set_by = ("min_version",)
    needs = "the target has no version there"
    types = ("string",)
    target_fits = (pl.col("target_type") == "string") & TARGET.str.contains(_VERSION)
    columns: ClassVar = {"oldest": pl.String}

    oldest: str

    @classmethod
    def of(cls, entry: Members, options: Strict, lists: Collection[Listed]) -> Self:
        return cls(entry.field, entry.min_version or "")

    @property
    def words(self) -> str:
        return f"version >= {self.oldest}"

    @property
    def uses_target(self) -> bool:
        return self.oldest == FROM_TARGET

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        oldest, ahead = pl.col("oldest"), pl.col("ahead")
        questions = ["target_value", "observed_value"]
        rows = rows.with_columns(
            target_value=pl.when(oldest == FROM_TARGET).then(TARGET).otherwise(oldest)
        )
        agrees = (
            pl.when(~OBSERVED.str.contains(_VERSION)).then(False).when(ahead != 0).then(ahead > 0)
        )
        # A fleet has few versions, so each is read once.
        answers = (
            rows.select(questions)
            .unique()
            .with_columns(ahead=_release(OBSERVED) - _release(TARGET))
            .select(*questions, agrees=agrees)
        )
        return rows.join(answers, questions).with_columns(delta=None, allowed=None)

    def settle(self, target: str, observed: str) -> Verdict:
        return Verdict(_order(observed) >= _order(target))


def _release(version: pl.Expr) -> pl.Expr:
    """The first three numbers as one integer. Null if one of them is too large for that."""
    numbers = version.str.extract(r"^v?([0-9.]+)").str.split(".")
    major, minor, patch = (
        numbers.list.get(place, null_on_oob=True)
        .fill_null("0")
        .cast(pl.UInt32, strict=False)
        .cast(pl.Int128)
        for place in range(3)
    )
    return (major * 2**32 + minor) * 2**32 + patch


def _order(version: str) -> tuple[object, ...]:
    release, _, early = version.removeprefix("v").partition("+")[0].partition("-")
    numbers = list(map(Decimal, release.split(".")))
    while numbers and not numbers[-1]:
        numbers.pop()
    identifiers = [(0, Decimal(one)) if one.isdigit() else (1, one) for one in early.split(".")]
    return numbers, not early, identifiers
