"""What a place for reports has to be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import date

from pipeline.base.storage import Location, redact
from pipeline.publish.draft import Draft


class Store(ABC):
    def __init__(self, report: Location) -> None:
        self.report = report
        self.warnings: list[str] = []

    @contextmanager
    def _tidying(self, consequence: str) -> Iterator[None]:
        """How the run itself ends matters more than a failure to tidy up, which is a warning."""
        try:
            yield
        except Exception as error:
            warning = redact(
                f"old files in {self.report} could not be removed ({error}); {consequence}"
            )
            self.warnings = self.warnings or [warning]

    @abstractmethod
    def draft(self, run_date: date, *, shared: bool) -> AbstractContextManager[Draft]:
        """A live run's place. All of it that was not published is removed at the end.

        If `shared`, other machines need to reach its scratch files.
        """

    @abstractmethod
    def publish(self, draft: Draft, files: Sequence[str], manifest: bytes) -> None:
        """Makes the draft its date's one run, in a single step."""

    @abstractmethod
    def withdraw(self, run_date: date) -> None:
        """Takes a date out of the report, in a single step. Its files go with the next sweep."""

    @abstractmethod
    def sweep(self) -> int:
        """Removes the files of runs that are neither published nor live, and counts those runs."""
