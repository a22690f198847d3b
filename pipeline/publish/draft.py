"""The hidden folder in which a run writes, until it is published."""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime

from pipeline.base.storage import Location
from pipeline.base.tables import TABLES, Table

SCRATCH = "scratch"


@dataclass(frozen=True)
class Draft:
    run_id: str
    run_date: date
    folder: Location
    scratch: Location

    def file(self, table: Table, number: int) -> str:
        return self.file_named(table.name, number)

    def file_named(self, table: str, number: int) -> str:
        """Its name below the date's folder. The run's id in it keeps two runs from ever mixing."""
        return f"{table}/{self.run_id}-{number:05}.parquet"

    def shard_file(self, table: Table, number: int) -> Location:
        """Of a table that is added up later, a shard writes its share to a scratch file."""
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
    """For work that stays in this process, and leaves nothing on a disk."""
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
    """Whatever has another name is not ours, and is never removed."""
    return bool(re.fullmatch(r"[0-9]{8}T[0-9]{6}-[0-9a-f]{8}", name))


def run_of(file_name: str) -> str:
    return file_name.rpartition("/")[2].rpartition("-")[0]
