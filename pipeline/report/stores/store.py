"""The steps of publishing that every store offers, and the draft that a run writes until then."""

import os
import re
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime

import msgspec

from pipeline.report.format import MANIFEST, DamagedDateError, Manifest, ReplacedRun, read_manifest
from pipeline.report.tables import TABLES, Table
from pipeline.support.errors import TransientError
from pipeline.support.storage import Location, redact

SCRATCH = "scratch"


@dataclass(frozen=True)
class Draft:
    """The hidden folder in which a run writes, until it is published."""

    run_id: str
    run_date: date
    folder: Location
    scratch: Location

    def file(self, table: Table, number: int) -> str:
        return self.file_named(table.name, number)

    def file_named(self, table: str, number: int) -> str:
        """Returns a file's name within the date's folder. The run's id keeps two runs apart."""
        return f"{table}/{self.run_id}-{number:05}.parquet"

    def shard_file(self, table: Table, number: int) -> Location:
        """Returns where a shard writes a table: in scratch space, if it is to be summed later."""
        if table.summed_by:
            return self.scratch / f"{table.name}-{number}"
        return self.folder / self.file(table, number)


@contextmanager
def temporary_draft(run_date: date) -> Iterator[Draft]:
    """A draft outside any report, for a run that is not going to be published."""
    with tempfile.TemporaryDirectory(prefix="twindiff-") as path:
        folder = Location.of(path)
        for name in (SCRATCH, *(table.name for table in TABLES)):
            os.mkdir((folder / name).path)
        yield Draft(new_run_id(), run_date, folder, folder / SCRATCH)


@contextmanager
def draft_in_memory(run_date: date) -> Iterator[Draft]:
    """A draft for work that stays in this process, and leaves nothing on a disk."""
    run_id = new_run_id()
    folder = Location.of(f"memory://twindiff-{run_id}")
    folder.fs.mkdir(folder.path)
    try:
        yield Draft(run_id, run_date, folder, folder / SCRATCH)
    finally:
        folder.fs.rm(folder.path, recursive=True)


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def is_run_id(name: str) -> bool:
    """Whether `new_run_id` could have made the name. Nothing with another name is ever removed."""
    return bool(re.fullmatch(r"[0-9]{8}T[0-9]{6}-[0-9a-f]{8}", name))


def run_id_of(file_name: str) -> str:
    return file_name.rpartition("/")[2].rpartition("-")[0]


class Store(ABC):
    def __init__(self, report: Location) -> None:
        self.report = report
        self.warnings: list[str] = []

    @contextmanager
    def warn_if_cleanup_fails(self, consequence: str) -> Iterator[None]:
        """Turns an error in cleaning up into a warning, as the run's own result matters more."""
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
        """Writes the manifest. `replaces` is filled in only now, as a run may just have ended."""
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
        """Creates a run's draft. Whatever was not published is removed after the block.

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
