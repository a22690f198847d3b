"""A condition is a check of the observed value alone, which replaces the comparison."""

from collections.abc import Collection
from typing import Any, ClassVar, Self

import polars as pl

from pipeline.report.tables import Status
from pipeline.rules.checks.check import Check
from pipeline.rules.spellings import AS_WRITTEN, Spelling
from pipeline.rules.values import PatternList
from pipeline.syntax.values import TYPE_NAMES

FROM_TARGET = "target"
"""The word that stands in an entry for the target's value at the path."""


class Condition(Check, frozen=True):
    """A kind of condition. An entry of `expect` is of this kind if it has any of `set_by`."""

    types: ClassVar[Collection[str]] = TYPE_NAMES
    """The types of value that can meet the condition."""
    reveals_value: ClassVar[bool] = True
    """Whether the condition says something about the value, and so is masked at a secret path."""
    takes = pl.col("status") == "in_tolerance"
    target_fits: ClassVar[pl.Expr]
    """With `uses_target`: the rows whose target gives a bound. `needs` says what others lack."""

    @classmethod
    def of(
        cls, entry: Any, options: Any, lists: Collection[PatternList], spelling: Spelling
    ) -> Self:
        """Builds the condition of an entry, for a path that is on these `lists`."""
        raise NotImplementedError

    @staticmethod
    def applicable_spelling(spelling: Spelling) -> Spelling:
        """Returns the part of a path's `rewrites` and `compare_as` that applies before `judge`."""
        return AS_WRITTEN

    @property
    def description(self) -> str:
        """What the report shows as `expected`."""
        raise NotImplementedError

    @property
    def cell_types(self) -> Collection[str]:
        """The types that a CSV cell takes under this condition, if it can be read as one."""
        return ()

    @property
    def uses_target(self) -> bool:
        return False

    def without_target(self) -> Self | None:
        """Returns what is left of the condition where the target gives no bound, if anything."""
        return None

    @staticmethod
    def doubt_warning(entry: Any) -> str | None:
        """Returns the warning, if any, for an entry whose condition `doubts` a verdict."""
        return None

    def status(self, observed_type: str | None) -> Status:
        """Returns the status by type alone. Rows left `in_tolerance` go on to `judge`."""
        if observed_type is None:
            return Status.MISSING_IN_OBSERVED
        return Status.IN_TOLERANCE if observed_type in self.types else Status.TYPE_MISMATCH
