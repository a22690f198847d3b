"""What a place for reports has to be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import date

import msgspec

from pipeline.base.errors import TransientError
from pipeline.base.report_format import (
    MANIFEST,
    DamagedDateError,
    Manifest,
    ReplacedRun,
    read_manifest,
)
from pipeline.base.storage import Location, redact
from pipeline.publish.draft import Draft


class Store(ABC):
    def __init__(self, report: Location) -> None:
        self.report = report
        self.warnings: list[str] = []

    @contextmanager
    def tidying(self, consequence: str) -> Iterator[None]:
        """How the run itself ends matters more than a failure to tidy up, which is a warning."""
        try:
            yield
        except Exception as error:
            warning = redact(
                f"old files in {self.report} could not be removed ({error}); {consequence}"
            )
            self.warnings = self.warnings or [warning]

    def _write_manifest(
        self, folder: Location, run_date: date, manifest: Manifest, instead_of: str | None
    ) -> Manifest:
        """Adds the runs that it replaces. This is done last, as another may just have ended."""
        earlier = None
        with suppress(DamagedDateError):
            earlier = read_manifest(self.report, run_date)
        if instead_of and not (earlier and earlier.run_id == instead_of):
            raise TransientError(f"{run_date} was run again or removed meanwhile; try again")
        if earlier:
            replaces = [*earlier.replaces, ReplacedRun(earlier.run_id, earlier.started_at)]
            manifest = msgspec.structs.replace(manifest, replaces=replaces)
        with (folder / MANIFEST).create(durable=True) as stream:
            stream.write(manifest.to_json())
        return manifest

    @abstractmethod
    def draft(self, run_date: date, *, shared: bool) -> AbstractContextManager[Draft]:
        """A live run's place. All of it that was not published is removed at the end.

        If `shared`, other machines need to reach its scratch files.
        """

    @abstractmethod
    def publish(self, draft: Draft, manifest: Manifest, instead_of: str | None = None) -> Manifest:
        """Makes the draft its date's one run, in a single step. Returns the manifest as written.

        With `instead_of`, it does so only while the date's run still has that id.
        """

    @abstractmethod
    def withdraw(self, run_date: date) -> None:
        """Takes a date out of the report, in a single step. Its files go with the next sweep."""

    @abstractmethod
    def sweep(self) -> int:
        """Removes the files of runs that are neither published nor live, and counts those runs."""
