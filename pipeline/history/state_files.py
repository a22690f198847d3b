"""How the states lie as files. Each file's name says what it is, and has its checksum."""

import hashlib
import re
import zlib
from datetime import date
from typing import NamedTuple

from pipeline.base.storage import Location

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


def checksum_of(file: Location) -> str:
    """The file is not opened, as another run may store it again or remove it meanwhile."""
    checksum, size = 0, file.fs.size(file.path)
    for start in range(0, size, _BLOCK):
        block = file.fs.cat_file(file.path, start=start, end=min(start + _BLOCK, size))
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
