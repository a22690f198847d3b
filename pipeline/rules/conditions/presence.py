"""`present`: a path has to exist, whatever it holds, or must not exist."""

from collections.abc import Collection
from typing import Self

import polars as pl
from pydantic import Field

from pipeline.report.tables import Status
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import Entry, PatternList, Strict


class Members(Entry):
    present: bool | None = Field(default=None, description="Whether the path has to be there.")


class Presence(Condition, frozen=True):
    members = Members
    set_by = ("present",)
    reveals_value = False

    is_wanted: bool

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> Self:
        return cls(entry.field, bool(entry.present))

    @property
    def description(self) -> str:
        return "present" if self.is_wanted else "absent"

    def status(self, observed_type: str | None) -> Status:
        if self.is_wanted:
            return super().status(observed_type)
        return Status.UNEXPECTED_IN_OBSERVED if observed_type else Status.IN_TOLERANCE

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.with_columns(agrees=True, delta=None, allowed=None)
