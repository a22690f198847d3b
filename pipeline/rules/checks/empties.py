"""Under `empty_equals_absent`, an absent value, null, "", [] and {} all agree."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Self

import polars as pl

from pipeline.rules.checks.check import Check
from pipeline.rules.values import Entry, PatternList, Strict

_HAS_A_SIDE = pl.any_horizontal(pl.col("target_type", "observed_type").is_not_null())


def _is_empty(side: str) -> pl.Expr:
    """Whether one side is empty or absent. A container's row has a value only if it is empty."""
    type_, value = pl.col(f"{side}_type"), pl.col(f"{side}_value")
    return (
        type_.is_null()
        | (type_ == "null")
        | ((type_ == "string") & (value == ""))
        | (type_.is_in(["object", "array"]) & value.is_not_null())
    )


class Empties(Check, frozen=True):
    # A path that neither side has is a row only where it is demanded, as by peers.
    takes = _is_empty("target") & _is_empty("observed") & _HAS_A_SIDE
    also_reads = ("target_type",)
    columns: ClassVar = {"may_be_unexpected": pl.Boolean}

    may_be_unexpected: bool

    @classmethod
    def chosen(
        cls, entries: Sequence[Entry], options: Strict, lists: Collection[PatternList]
    ) -> Self | None:
        may_be_unexpected = PatternList.FORBIDDEN not in lists
        return cls(None, may_be_unexpected) if PatternList.MAY_BE_EMPTY in lists else None

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        rows = rows.filter(pl.col("may_be_unexpected") | pl.col("target_type").is_not_null())
        return rows.with_columns(agrees=True, delta=None, allowed=None)

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        return leaves.select(pl.when(_is_empty("observed")).then(pl.lit("empty"))).to_series()

    def explain(self) -> tuple[str, str]:
        but = "" if self.may_be_unexpected else ", but an unexpected one is forbidden"
        return "empties", f'absent, null, "", [] and {{}} all agree{but}'
