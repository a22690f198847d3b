"""A condition is a check of the observed value alone, which replaces the comparison."""

from collections.abc import Collection
from typing import Any, ClassVar, Self

import polars as pl

from pipeline.report.tables import Status
from pipeline.rules.checks.check import Check
from pipeline.rules.spellings import AS_WRITTEN, Spelling
from pipeline.rules.values import Listed
from pipeline.syntax.values import TYPE_NAMES

FROM_TARGET = "target"
"""The word that stands in an entry for the target's value at the path."""


class Condition(Check, frozen=True):
    """Its `members` are those of an entry of `expect`, and any of `set_by` makes it this kind."""

    types: ClassVar[Collection[str]] = TYPE_NAMES
    """The types of value that can meet it."""
    tells_values: ClassVar[bool] = True
    """Whether it says something of the value, and so has to be hidden at a secret path."""
    takes = pl.col("status") == "in_tolerance"
    target_fits: ClassVar[pl.Expr]
    """If it `uses_target`: the rows whose target gives a bound. `needs` says what the rest lack."""

    @classmethod
    def of(cls, entry: Any, options: Any, lists: Collection[Listed], spelling: Spelling) -> Self:
        """The condition of an entry, at a path that is on these `lists`."""
        raise NotImplementedError

    @staticmethod
    def respelled_by(spelling: Spelling) -> Spelling:
        """Which part of a path's `rewrites` and `compare_as` applies before it sees the values."""
        return AS_WRITTEN

    @property
    def words(self) -> str:
        """What the report shows as `expected`."""
        raise NotImplementedError

    @property
    def cell_types(self) -> Collection[str]:
        """The types that a cell of a CSV file takes under it, if the cell can be read as one."""
        return ()

    @property
    def uses_target(self) -> bool:
        return False

    def without_target(self) -> Self | None:
        """What still holds of it where the target gives no bound, if anything."""
        return None

    @staticmethod
    def caution(entry: Any) -> str | None:
        """The warning about an entry whose condition `doubts` a verdict, if it deserves one."""
        return None

    def status(self, observed_type: str | None) -> Status:
        """What the type alone says. Rows that are left `in_tolerance` go to `judge`."""
        if observed_type is None:
            return Status.MISSING_IN_OBSERVED
        return Status.IN_TOLERANCE if observed_type in self.types else Status.TYPE_MISMATCH
