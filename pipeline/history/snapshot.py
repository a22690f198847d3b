"""A report as its manifests describe it at one moment: one run for each date, and its files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

from pipeline.base.errors import UsageError
from pipeline.base.report_format import (
    MANIFEST,
    DamagedDateError,
    Manifest,
    Secrets,
    date_folder,
    is_published,
    published_dates,
    read_manifest,
)
from pipeline.base.storage import Location


@dataclass(frozen=True)
class Run:
    report: Location
    run_date: date
    manifest: Manifest | None = None
    gone: frozenset[str] = frozenset()
    """The listed files that are not there."""
    fault: str = ""
    """If there is no manifest, the whole message that says why."""

    @property
    def folder(self) -> Location:
        return date_folder(self.report, self.run_date)

    @property
    def files(self) -> list[str]:
        return self.manifest.files if self.manifest else []

    @property
    def tables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.partition("/")[0] for name in self.files if "/" in name))

    def files_of(self, table: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{table}/")]

    def damage(self, name: str) -> DamagedDateError:
        """Returns the error for one of its files that is gone or cannot be read."""
        if self.manifest is None:
            return DamagedDateError(self.run_date, self.fault)
        fault = "is gone" if name in self.gone else "cannot be read"
        return DamagedDateError.of(self.report, self.run_date, f"{name} {fault}")


@dataclass(frozen=True)
class Snapshot:
    report: Location
    runs: tuple[Run, ...]
    """Oldest first."""
    secrets: Secrets
    """Those of the report's newest date, wherever the history is made to end."""

    @classmethod
    def of(cls, report: Location) -> Self:
        runs = tuple(run for day in published_dates(report) for run in _run_of(report, day))
        if not runs:
            raise UsageError(f"there is no report at {report}: it has no published date")
        secrets = (run.manifest.secrets for run in reversed(runs) if run.manifest)
        return cls(report, runs, next(secrets, Secrets()))

    def until(self, run_date: date | None) -> Self:
        """Ends the history with this date, which has to be there. None is the newest."""
        if run_date is None:
            return self
        if run_date not in (run.run_date for run in self.runs):
            newest = self.runs[-1].run_date
            raise UsageError(f"{self.report} has no run for {run_date}; its newest is of {newest}")
        return replace(self, runs=tuple(run for run in self.runs if run.run_date <= run_date))

    def after(self, run_date: date) -> Self:
        return replace(self, runs=tuple(run for run in self.runs if run.run_date > run_date))

    def last(self, count: int) -> Self:
        return replace(self, runs=self.runs[-count:])

    def is_outdated(self) -> bool:
        """Whether one of its dates has been rerun or removed since."""
        now = Snapshot.of(self.report).runs
        return not all(run in now for run in self.runs)


def _run_of(report: Location, run_date: date) -> Iterator[Run]:
    """A date that is rerun just now can look damaged, so damage has to be seen twice in a row."""
    before, run = None, _look_at(report, run_date)
    while (run.gone or run.fault) and run != before:
        if not is_published(report, run_date):
            return
        before, run = run, _look_at(report, run_date)
    yield run


def _look_at(report: Location, run_date: date) -> Run:
    try:
        manifest = read_manifest(report, run_date)
        if manifest is None:
            raise DamagedDateError.of(report, run_date, f"{MANIFEST} is gone")
    except DamagedDateError as error:
        return Run(report, run_date, fault=str(error))
    try:
        there = date_folder(report, run_date).walk()
    except FileNotFoundError:
        there = []
    return Run(report, run_date, manifest, frozenset(manifest.files).difference(there))
