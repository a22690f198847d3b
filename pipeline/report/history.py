"""Opens a report's history for `summary`, `show` and `html`: cut at damage, and with no secrets."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

import duckdb

from pipeline.base.report_format import DamagedDateError
from pipeline.base.storage import Location
from pipeline.history.snapshot import Snapshot
from pipeline.report.connection import connect, read_report
from pipeline.report.damage import require_whole
from pipeline.report.views import script

Result = TypeVar("Result")
Row = dict[str, Any]


@dataclass(frozen=True)
class History:
    db: duckdb.DuckDBPyConnection
    snapshot: Snapshot
    damage: DamagedDateError | None = None
    """Why the history starts later than the report does, if so."""

    @property
    def run_date(self) -> date:
        return self.snapshot.runs[-1].run_date

    @property
    def start(self) -> date:
        return self.snapshot.runs[0].run_date

    @property
    def damaged_date(self) -> date | None:
        return self.damage.run_date if self.damage else None

    def rows(self, query: str, **parameters: object) -> list[Row]:
        result = self.db.execute(self._dated(query), parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def use(self, *views: str) -> None:
        """Sets up views of `sql/`, which is far quicker once their tables have been narrowed."""
        self.db.execute(script({}, views))

    def keep(self, name: str, query: str, **parameters: object) -> None:
        """Holds a query's rows in a table of this name."""
        self.db.execute(f"CREATE TABLE {name} AS {self._dated(query)}", parameters)

    def narrow(self, view: str, query: str, **parameters: object) -> None:
        """Puts some rows in the place of a whole table. The views on it then answer quickly."""
        self.keep(f"some_{view}", query, **parameters)
        self.db.execute(f"CREATE OR REPLACE VIEW {view} AS FROM some_{view}")

    def _dated(self, query: str) -> str:
        """`$date` is the last date. As a constant, it lets DuckDB skip the other dates' files."""
        return query.replace("$date", f"DATE '{self.run_date}'")


def read_history(
    report: Location, wanted: date | None, read: Callable[[History], Result]
) -> tuple[Result, list[str]]:
    """Calls `read` on the history up to a date; for None, the newest. Also returns warnings."""
    result, damage = read_report(report, lambda snapshot: _read(snapshot.until(wanted), read))
    return result, [f"the history is cut, as {damage}"] if damage else []


def _read(
    snapshot: Snapshot, read: Callable[[History], Result], damage: DamagedDateError | None = None
) -> tuple[Result, DamagedDateError | None]:
    try:
        for run in reversed(snapshot.runs):
            require_whole(run)
        with connect(snapshot, (), masks_secrets=True) as db:
            return read(History(db, snapshot, damage)), damage
    except DamagedDateError as error:
        if error.run_date == snapshot.runs[-1].run_date or snapshot.is_outdated():
            raise
        return _read(snapshot.after(error.run_date), read, error)
