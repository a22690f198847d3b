"""Fills in what reports of earlier releases lack, so that all other code sees today's tables.

A table that a date lacks has no rows, a column is NULL, and a member of the manifest has its
default. Where NULL would be wrong, `FILLS` has the right value, as SQL for DuckDB and Polars alike:

>>> import duckdb
>>> old = "SELECT true AS deviates, NULL::VARCHAR AS severity"
>>> duckdb.sql(upgrade_query("leaves", old)).fetchall()
[(True, 'major')]

Before 0.11 each table of a state was an `OldStateFile`. `migration` converts what `prune` kept, and
carries over the ids of problems. All else is worked out again from the dates.

One thing cannot be filled in here, as it takes the next night's votes. Before 0.11 peers held no
target, and `peer_paths` had no `last_agreed` or `target_type`: see `sql/peers/earlier_targets.sql`.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from pipeline.history.state_folders import StateName

_SEVERITY = "coalesce(severity, CASE WHEN deviates THEN 'major' END)"
FILLS = {
    "leaves": {"severity": _SEVERITY},
    "drift": {"severity": _SEVERITY},
    "documents": {
        "presence": "coalesce(presence, 'compared')",
        # Some releases stored silent and untargeted devices as conforming.
        "conforms": "conforms AND coalesce(presence, 'compared') = 'compared'",
    },
}
"""For each table, the columns that an earlier release left out or got wrong."""

_OLD_FILE = re.compile(
    r"(step|pruned)\.([0-9]{4}-[0-9]{2}-[0-9]{2})\.([0-9a-f-]+)\.([0-9a-f]+)"
    r"\.([a-z_]+)\.([0-9a-f]{8})\.parquet"
)


def upgrade_query(table: str, rows: str) -> str:
    """Wraps a query for a table's stored rows, so that it gives them as today's release would."""
    if table not in FILLS:
        return rows
    columns = ", ".join(f"{value} AS {name}" for name, value in FILLS[table].items())
    return f"SELECT * REPLACE ({columns}) FROM ({rows})"


class OldStateFile(NamedTuple):
    """One table of a state before 0.11: `KIND.DATE.PARENT.KEY.TABLE.CHECKSUM.parquet`."""

    name: str
    state: StateName
    parent: str
    table: str
    checksum: str

    @property
    def is_marker(self) -> bool:
        """Whether this is the table that was written last, which shows that its state is whole."""
        return self.table == "notes"


def old_files(names: Iterable[str]) -> list[OldStateFile]:
    """Picks the old files out of the names in a history's folder."""
    files = []
    for match in filter(None, map(_OLD_FILE.fullmatch, sorted(names))):
        kind, day, parent, key, table, checksum = match.groups()
        with suppress(ValueError):
            state = StateName(kind, date.fromisoformat(day), key)
            files.append(OldStateFile(match[0], state, parent, table, checksum))
    return files
