"""What a finished run tells its caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from pipeline.history.standing import Standing


@dataclass(frozen=True)
class WorstPath:
    path: str
    deviations: int


@dataclass(frozen=True, kw_only=True)
class Summary(Standing):
    """The headline figures of a published run. Its manifest has the rest."""

    run_id: str
    run_date: date
    report: str
    """The date's folder."""
    records: int
    nonconforming: int
    """The documents that drift, are silent or are untargeted."""
    rejects: int
    leaves: Mapping[str, int]
    """The number of rows with each status."""
    worst_paths: Sequence[WorstPath]
    warnings: Sequence[str]
    seconds: float
    waived: int = 0
    """The rows that would deviate but for a waiver."""
    left_out: int = 0
    """Under the preset `kubernetes`: the live objects that have no manifest."""
    replaces: Sequence[str] = ()
    """The ids of the earlier runs of this date, oldest first."""


@dataclass(frozen=True, kw_only=True)
class DryRunSummary(Summary):
    """What a run would have published, and how its deviations differ from the published ones."""

    compared_with: date | None
    """The run date if that is published, else the report's newest; None if it has no date."""
    hidden: Mapping[str, int]
    """The number of published deviations that would disappear, by path, largest first."""
    revealed: Mapping[str, int]
    """The number of deviations that would appear, by path."""
