"""Under `numeric_strings`, a string that holds a JSON number is compared as that number."""

from collections.abc import Collection, Sequence
from typing import Self

import polars as pl

from pipeline.base.canonical import exact_number
from pipeline.rules.checks.check import Verdict, both_are
from pipeline.rules.checks.numbers import Members, Numbers, Options, plain_decimals
from pipeline.rules.values import Listed

JSON_NUMBER = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?$"


def is_numeric(side: str) -> pl.Expr:
    type_, value = pl.col(f"{side}_type"), pl.col(f"{side}_value")
    return (type_ == "number") | ((type_ == "string") & value.str.contains(JSON_NUMBER))


class NumericStrings(Numbers, frozen=True):
    takes = is_numeric("target") & is_numeric("observed") & ~both_are("number")

    @classmethod
    def chosen(
        cls, entries: Sequence[Members], options: Options, lists: Collection[Listed]
    ) -> Self | None:
        return super().chosen(entries, options, lists) if Listed.NUMERIC in lists else None

    def settle(self, target: str, observed: str) -> Verdict:
        """A hash such as `12e4567` reads as a number that is out of range, and is still itself."""
        if target == observed and exact_number(target) is None:
            return Verdict(agrees=True)
        return super().settle(target, observed)

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        return plain_decimals(leaves, is_numeric("observed"))

    def explain(self) -> tuple[str, str]:
        return "in quotes", "a string that holds a number is compared as that number"
