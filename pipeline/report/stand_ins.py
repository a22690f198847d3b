"""Stand-ins for the files that a report has lost.

DuckDB refuses a whole list of files if one is not there. A stand-in is always there, and fails only
when it is opened. So a query fails if it needs the damaged date, and works if its filter skips it.
"""

from typing import Any, NoReturn

from fsspec import AbstractFileSystem

from pipeline.base.report_format import DamagedDateError
from pipeline.history.snapshot import Run


class StandIns(AbstractFileSystem):  # type: ignore[misc]
    protocol = "damaged"
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._errors: dict[str, DamagedDateError] = {}

    def address_for(self, run: Run, name: str) -> str:
        path = f"{len(self._errors)}/run_date={run.run_date}/lost"
        self._errors[path] = run.damage(name)
        return f"{self.protocol}://{path}"

    def damage_behind(self, error: Exception) -> DamagedDateError | None:
        """DuckDB hands on only the text of what a file system raises."""
        return next((one for one in self._errors.values() if str(one) in str(error)), None)

    def glob(self, path: str, **_: Any) -> list[str]:
        return [self._strip_protocol(path)]

    def _open(self, path: str, **_: Any) -> NoReturn:
        raise self._errors[path]
