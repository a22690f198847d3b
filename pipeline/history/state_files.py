"""How the states lie as files. Each file's name says what it is, and has its checksum."""

import hashlib
import re
import zlib
from collections.abc import Container, Iterable
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from pipeline.base.storage import Location
from pipeline.history.tables import State

STATE_FILE = re.compile(
    r"(step|pruned)\.([0-9]{4}-[0-9]{2}-[0-9]{2})\.([0-9a-f]+)-?([0-9a-f]*)\.([0-9a-f]+)"
    r"\.([a-z_]+)\.[0-9a-f]{8}\.parquet"
)
_BLOCK = 8 << 20


class Name(NamedTuple):
    """A state's name. Its files are `KIND.DATE.PARENT[-SECRETS].KEY.TABLE.CHECKSUM.parquet`."""

    kind: str
    """`step`, or `pruned` for what is kept of the last pruned date."""
    run_date: date
    parent: int
    """The key of the state before. A pruned state has the time of writing: the latest counts."""
    key: int
    """The XOR of a hash of each run that went into it, which a stock DuckDB can work out too."""
    secrets: str = ""
    """The fingerprint of those under which something that went into it had to be masked."""

    @property
    def prefix(self) -> str:
        secrets = self.secrets and f"-{self.secrets}"
        return f"{self.kind}.{self.run_date}.{self.parent:015x}{secrets}.{self.key:015x}"

    @property
    def digest(self) -> str:
        return hashlib.md5(self.prefix.encode(), usedforsecurity=False).hexdigest()


class StateFiles:
    """The files that have been listed or stored. One that is found intact is not read again."""

    def __init__(self) -> None:
        self.listed: dict[tuple[Name, str], list[Location]] = {}
        """The copies of each table of each state, intact or not."""
        self._intact: set[Location] = set()

    def add(self, folder: Location, names: Iterable[str]) -> None:
        for match in filter(None, map(STATE_FILE.fullmatch, names)):
            kind, day, parent, secrets, key, table = match.groups()
            name = Name(kind, date.fromisoformat(day), int(parent, 16), int(key, 16), secrets)
            self.listed.setdefault((name, table), []).append(folder / match[0])

    def find(self, name: Name, table: str) -> Location | None:
        """Returns the first copy that is intact."""
        for file in self.listed.get((name, table), ()):
            with suppress(FileNotFoundError):
                if file in self._intact or _checksum(file) == file.path.split(".")[-2]:
                    self._intact.add(file)
                    return file
        return None

    def keep(self, name: Name, files: State, folder: Location) -> State:
        """Moves a state's files into the folder, under their names."""
        kept = {}
        for table, file in files.items():
            kept[table] = folder / f"{name.prefix}.{table}.{_checksum(file)}.parquet"
            file.move_to(kept[table])
            self.listed.setdefault((name, table), []).append(kept[table])
            self._intact.add(kept[table])
        return kept

    def of_states(self, names: Container[Name]) -> set[Location]:
        """Two runs at once may both have stored a state. Both get the same copy here."""
        found: set[Location] = set()
        for (name, table), files in self.listed.items():
            if name in names:
                found.update(files if len(files) < 2 else filter(None, [self.find(name, table)]))
        return found


def _checksum(file: Location) -> str:
    """The file is not opened, as another run may store it again or remove it meanwhile."""
    checksum, size = 0, file.fs.size(file.path)
    for start in range(0, size, _BLOCK):
        block = file.fs.cat_file(file.path, start=start, end=min(start + _BLOCK, size))
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
