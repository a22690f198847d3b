"""A report at one moment: one run for each date, as its manifest describes it, and its history.

Every reader gets a date's rows through `Run.file`, which masks the report's newest secrets.
"""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, TypeVar

from pipeline.history.old_reports import OldStateFile, old_files
from pipeline.report.format import (
    HISTORY,
    MANIFEST,
    DamagedDateError,
    Manifest,
    Secrets,
    date_folder,
    folder_dates,
    is_published,
    parse_manifest,
    read_manifest_bytes,
    require_report,
)
from pipeline.secrets.remembered import fingerprint, have_secrets_grown, secrets_of_report
from pipeline.support.errors import TransientError, TwindiffError, UsageError
from pipeline.support.storage import MAX_PARALLEL_REQUESTS, Location

if TYPE_CHECKING:
    from pipeline.history.masked_files import MaskedDate

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_TRIES = 10
_PARQUET_MAGIC = b"PAR1"


@dataclass(frozen=True)
class Run:
    report: Location
    run_date: date
    manifest: Manifest | None = None
    digest: str = ""
    """The MD5 of the manifest's text, which tells this run from any other."""
    error_message: str = ""
    """If there is no manifest, the whole message that says why."""
    secrets: Secrets = field(default_factory=Secrets)
    """The report's newest secrets, which may be more than the run knew."""
    noted_exposed: bool | None = None
    """The answer to `is_exposed`, if the history has a note of it."""
    draft: Location | None = None
    """Where a dry run has its files."""

    @cached_property
    def folder(self) -> Location:
        return self.draft or date_folder(self.report, self.run_date)

    @property
    def files(self) -> list[str]:
        return self.manifest.files if self.manifest else []

    @cached_property
    def missing_files(self) -> set[str]:
        """The listed files that are not there."""
        with suppress(FileNotFoundError):
            return set(self.files).difference(self.folder.walk())
        return set(self.files)

    @property
    def tables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.partition("/")[0] for name in self.files if "/" in name))

    def files_of(self, table: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{table}/")]

    def file(self, name: str) -> Location:
        """Returns the stored file or, if that holds what has become secret since, a masked copy."""
        return (self.masked.copy_of(name) if self.may_be_exposed else None) or self.folder / name

    @cached_property
    def may_be_exposed(self) -> bool:
        """Whether the files may hold what has become secret since. This opens no file."""
        is_behind = self.manifest is not None and have_secrets_grown(
            self.secrets, self.manifest.secrets
        )
        return is_behind and self.noted_exposed is not False

    @cached_property
    def is_exposed(self) -> bool | None:
        """Whether the files hold a secret. None if the date is too damaged to tell."""
        if self.manifest is not None:
            with suppress(DamagedDateError):
                return self.may_be_exposed and (self.noted_exposed or self.masked.holds_secrets())
        return None

    @cached_property
    def masked(self) -> "MaskedDate":
        from pipeline.history.masked_files import MaskedDate

        if self.manifest is None:
            raise self.damage(MANIFEST)
        # A copy of the run, as a cycle would keep the scratch files until garbage is collected.
        return MaskedDate(self.folder, self.secrets, self.manifest, replace(self).damage)

    def require_intact(self) -> Manifest:
        """Returns the manifest, if the files are all there and end as Parquet files do."""
        if self.manifest is None:
            raise self.damage(MANIFEST)
        names = [name for name in self.files if name.endswith(".parquet")]
        for name in filter(None, map_requests(self.report, self._name_if_truncated, names)):
            raise self.damage(name)
        return self.manifest

    def damage(self, name: str) -> DamagedDateError:
        """Returns the error for a file of the run that is gone or cannot be read."""
        if self.manifest is None:
            return DamagedDateError(self.run_date, self.error_message)
        reason = "is gone" if name in self.missing_files else "cannot be read"
        return DamagedDateError.of(self.report, self.run_date, f"{name} {reason}")

    def _name_if_truncated(self, name: str) -> str | None:
        with suppress(FileNotFoundError), (self.folder / name).open(read_ahead=False) as stream:
            stream.seek(max(stream.seek(0, 2) - len(_PARQUET_MAGIC), 0))
            return None if stream.read() == _PARQUET_MAGIC else name
        return name


@dataclass(frozen=True)
class Snapshot:
    report: Location
    runs: tuple[Run, ...]
    """Oldest first."""
    history_files: frozenset[str]
    secrets: Secrets
    """The report's newest secrets, even if the snapshot ends at an earlier date."""
    version: int
    """Changes with any date or any file of the history."""

    @classmethod
    def of(cls, report: Location) -> Self:
        dates = folder_dates(require_report(report))
        runs = tuple(filter(None, map_requests(report, partial(_read_run, report), dates)))
        if not runs:
            raise UsageError(f"there is no report at {report}: it has no published date")
        # In this order: `prune` stores what it keeps of a date before it removes that date.
        files = frozenset((report / HISTORY).files_below())
        secrets = secrets_of_report(run.manifest for run in runs if run.manifest)
        version = hash((files, *((run.run_date, run.digest) for run in runs)))
        return cls(report, runs, files, secrets, version).under(secrets)

    def under(self, secrets: Secrets) -> Self:
        shown = replace(self, secrets=secrets)
        runs = (
            replace(run, secrets=secrets, noted_exposed=shown.noted_exposure(run.digest))
            for run in self.runs
        )
        return replace(shown, runs=tuple(runs))

    def noted_exposure(self, digest: str) -> bool | None:
        """Whether a run, or what `prune` kept, was found to hold a secret. None if unknown."""
        for is_exposed in (True, False):
            if self.note_name(digest, is_exposed) in self.history_files:
                return is_exposed
        return None

    def note_name(self, digest: str, is_exposed: bool) -> str:
        """Returns the name of the empty file that notes whether a run holds a secret."""
        return f"{'exposed' if is_exposed else 'clean'}.{digest}.{self.fingerprint}"

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.secrets)

    @cached_property
    def old_files(self) -> list[OldStateFile]:
        return old_files(self.history_files)

    def until(self, run_date: date | None) -> Self:
        """Ends the snapshot with this date, which has to be there. None is the newest."""
        if run_date is None:
            return self
        if run_date not in (run.run_date for run in self.runs):
            newest = self.runs[-1].run_date
            raise UsageError(f"{self.report} has no run for {run_date}; its newest is of {newest}")
        return replace(self, runs=tuple(run for run in self.runs if run.run_date <= run_date))

    def after(self, run_date: date) -> Self:
        """Returns the report as if it had begun after this date."""
        runs = tuple(run for run in self.runs if run.run_date > run_date)
        return replace(self, runs=runs, history_files=frozenset())

    def is_outdated(self) -> bool:
        return Snapshot.of(self.report).version != self.version


def read_report(report: Location, read: Callable[[Snapshot], _Result]) -> _Result:
    """Calls `read`, and again on a new snapshot if it fails because the report has changed."""
    for _ in range(_MAX_TRIES):
        snapshot = Snapshot.of(report)
        try:
            return read(snapshot)
        except (TwindiffError, OSError):
            if not snapshot.is_outdated():
                raise
    raise TransientError(f"{report} kept changing while it was read; try again")


def _read_run(report: Location, run_date: date) -> Run | None:
    # A manifest is gone for a moment if its date is rerun just then, so it is looked for twice.
    text = read_manifest_bytes(report, run_date) or read_manifest_bytes(report, run_date)
    if text is None and not is_published(report, run_date):
        return None
    try:
        if text is None:
            raise DamagedDateError.of(report, run_date, f"{MANIFEST} is gone")
        digest = hashlib.md5(text, usedforsecurity=False).hexdigest()
        return Run(report, run_date, parse_manifest(text, report, run_date), digest)
    except DamagedDateError as error:
        return Run(report, run_date, error_message=str(error))


def map_requests(
    report: Location, request: Callable[[_Item], _Result], items: Iterable[_Item]
) -> list[_Result]:
    if report.is_local:
        return list(map(request, items))
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))
