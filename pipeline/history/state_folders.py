"""Stores a state in `_history/`: a folder of Parquet files, and a marker that is written last.

A folder is named after what went into it, and after its marker's checksum. So its content never
changes, and two runs that store one state at once cannot spoil it.
"""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec

from pipeline.history.tables import VERSION
from pipeline.report.tables import Table
from pipeline.support.storage import Location

MARKER = "state.json"
_FOLDER_NAME = re.compile(
    r"(step|pruned)\.([0-9]{4}-[0-9]{2}-[0-9]{2})\.([0-9a-f-]+)\.([0-9a-f]{8})"
)


class StateName(NamedTuple):
    """Names a state, whose folder is `KIND.DATE.KEY.CHECKSUM`."""

    kind: str
    """`step`, or `pruned` for what is kept of the last pruned date."""
    run_date: date
    key: str

    def __str__(self) -> str:
        return f"{self.kind}.{self.run_date}.{self.key}"

    @classmethod
    def parse(cls, folder: str) -> "StateName | None":
        """Returns None for a folder that is not a state's."""
        if match := _FOLDER_NAME.fullmatch(folder):
            with suppress(ValueError):
                return cls(match[1], date.fromisoformat(match[2]), match[3])
        return None


class StateOrigin(msgspec.Struct, frozen=True):
    """What a state was made from: its own run, and the state that it follows."""

    run_id: str | None = None
    follows: str | None = None
    """The key of the state before. The first state of a history has none."""
    secrets: str = ""
    """The fingerprint of the report's secrets, if the run had to be masked."""


class FileInfo(NamedTuple):
    rows: int
    size: int
    checksum: str


class Marker(msgspec.Struct, frozen=True):
    version: int
    origin: StateOrigin
    files: dict[str, FileInfo]
    inherits: bool = False
    """Whether the state's problem ids came from an earlier release."""


@dataclass(frozen=True)
class State:
    run_date: date
    folder: Location
    marker: Marker

    def file_infos(self, table: Table) -> dict[Location, FileInfo]:
        files = self.marker.files.items()
        return {
            self.folder / name: info for name, info in files if name.startswith(f"{table.name}.")
        }

    def files_of(self, table: Table) -> list[Location]:
        return list(self.file_infos(table))

    def rows(self, table: Table) -> int:
        return sum(info.rows for info in self.file_infos(table).values())

    @property
    def size(self) -> int:
        return sum(file.size for file in self.marker.files.values())

    def is_intact(self) -> bool:
        """Reads every file, and compares its checksum."""
        try:
            files = self.marker.files.items()
            return all(
                checksum((self.folder / name).read()) == file.checksum for name, file in files
            )
        except FileNotFoundError:
            return False

    def looks_intact(self, listed: Iterable[str]) -> bool:
        """Checks the files' names. On a disk, reads them if one has a new size or time."""
        if not self.marker.files.keys() <= set(listed):
            return False
        if not self.folder.is_local:
            return True
        with suppress(FileNotFoundError):
            stored_at = os.stat(f"{self.folder.path}/{MARKER}").st_mtime_ns
            for name, file in self.marker.files.items():
                found = os.stat(f"{self.folder.path}/{name}")
                if found.st_size != file.size or found.st_mtime_ns > stored_at:
                    return self.is_intact()
            return True
        return False


def read_state(folder: Location, run_date: date) -> State | None:
    """Returns None if the marker is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if folder.path.endswith(checksum(text := (folder / MARKER).read())):
            return State(run_date, folder, msgspec.json.decode(text, type=Marker))
    return None


class StateWriter:
    """Collects a state's files in an empty local folder, and then moves them into the history."""

    def __init__(self, scratch: Location) -> None:
        self._scratch = scratch
        self._files: dict[str, FileInfo] = {}
        self.inherits = False

    def add(self, table: Table, rows: int, content: bytes) -> None:
        number = sum(name.startswith(f"{table.name}.") for name in self._files)
        name = f"{table.name}.{number}.parquet"
        Path(self._scratch.path, name).write_bytes(content)
        self._files[name] = FileInfo(rows, len(content), checksum(content))

    def copy(self, table: Table, state: State) -> None:
        for file, info in state.file_infos(table).items():
            self.add(table, info.rows, file.read())

    def store(self, name: StateName, origin: StateOrigin, within: Location) -> State:
        marker = Marker(VERSION, origin, self._files, self.inherits)
        text = msgspec.json.encode(marker)
        Path(self._scratch.path, MARKER).write_bytes(text)
        folder = within / f"{name}.{checksum(text)}"
        for file in (*self._files, MARKER):
            (self._scratch / file).move_to(folder / file)
        return State(name.run_date, folder, marker)


def checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
