"""`matches`: a regular expression matches the whole of a string."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Self

import polars as pl
from pydantic import AfterValidator, Field

from pipeline.rules.checks.check import OBSERVED
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import Entry, PatternList, Strict
from pipeline.syntax import regexes

_Regex = Annotated[str, Field(max_length=4000), AfterValidator(regexes.validate_regex)]


class Members(Entry):
    matches: _Regex | None = Field(default=None, description="A regular expression for it all.")


class Matches(Condition, frozen=True):
    members = Members
    set_by = ("matches",)
    types = ("string",)
    columns: ClassVar = {"whole": pl.String}

    expression: str

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> Self:
        return cls(entry.field, entry.matches or "")

    @property
    def whole(self) -> str:
        return regexes.anchor_both_ends(self.expression)

    @property
    def description(self) -> str:
        return f"matches {self.expression}"

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        # Polars keeps only a few compiled expressions, so each rule's rows must be adjacent.
        return rows.sort("rule_id").with_columns(
            agrees=OBSERVED.str.contains(pl.col("whole")), delta=None, allowed=None
        )
