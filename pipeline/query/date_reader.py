"""Opens one date for `summary`, `show`, the page and the gate, cut at any damage."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, TypeVar

from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.standing import Standing
from pipeline.history.state_folders import Name, State
from pipeline.history.tables import DEVICES, DRIFT, PROBLEMS, TOTALS
from pipeline.query.connection import WHEN_USED, Reader, Table, Warn, table_of
from pipeline.query.database import fit_threads, run_rows
from pipeline.query.views import script, state_rows
from pipeline.report.format import DamagedDateError
from pipeline.report.tables import DOCUMENTS, PEER_PATHS, REJECTS
from pipeline.report.tables import Table as StateTable
from pipeline.support.errors import UsageError
from pipeline.support.sql import list_literal, literal
from pipeline.support.storage import Location, scratch_folder_of

Result = TypeVar("Result")
Row = dict[str, Any]
Where = Mapping[str, Sequence[str]]
"""A device is chosen if each of these labels has one of its values."""

_VALUES_SHOWN = 10
_SEVERITY_RANK = """CREATE MACRO severity_rank(severity) AS
    CASE severity WHEN 'critical' THEN 3 WHEN 'major' THEN 2 WHEN 'minor' THEN 1 END"""


class DateReader(Reader):
    """The views over a snapshot's last date alone, and over the devices that `where` chooses."""

    def __init__(
        self, snapshot: Snapshot, where: Where, warn: Warn, damage: DamagedDateError | None = None
    ) -> None:
        """`damage` is why the history starts later than the report does, if it does."""
        self.run_date, self.manifest = snapshot.runs[-1].run_date, snapshot.runs[-1].require_whole()
        self.where, self.damage = where, damage
        self.damaged_date = damage.run_date if damage else None
        self._overviews: dict[Name, tuple[Row, str]] = {}
        super().__init__(snapshot, warn)
        fit_threads(self.db, snapshot.report, self.manifest.counts)
        self.db.execute(f"CREATE MACRO tonight() AS DATE '{self.run_date}'; {_SEVERITY_RANK}")
        self.steps = self.history.leading_to(self.history.steps[self.run_date])

    @cached_property
    def state(self) -> State:
        """In a bucket, to check its files would be to fetch them all."""
        return self.history.state(self.steps[-1], check_files=self.snapshot.report.is_local)

    @cached_property
    def totals(self) -> Row:
        """The state's one row of `TOTALS`, whose counts are of the whole fleet."""
        return self.rows(state_rows(TOTALS, [self.state]))[0]

    @cached_property
    def standing(self) -> Standing:
        if not self.where:
            return Standing.within(self.totals)
        counts = "SELECT presence, conforms, count(*) FROM _history.latest_devices GROUP BY ALL"
        return Standing.of(self.db.execute(counts).fetchall())

    def overview(self) -> Row:
        """Returns the totals of the chosen devices. The problems are then theirs too."""
        if not self.where:
            return self.totals
        counts, problems = self._overview_of(self.steps[-1])
        self.db.execute(
            "CREATE OR REPLACE VIEW _history.all_problems AS"
            f" SELECT tonight() AS run_date, * FROM {problems}"
        )
        return self.totals | counts

    def problems_on(self, step: Name) -> str:
        """Returns a query for the `PROBLEMS` of any date, as the chosen devices had them."""
        if self.where:
            return f"FROM {self._overview_of(step)[1]}"
        return self.state_rows(PROBLEMS, [step])

    def _overview_of(self, step: Name) -> tuple[Row, str]:
        """Returns the counts of the chosen devices, and the name of a table of their problems."""
        import polars as pl

        from pipeline.history.overview import overview_of

        if step not in self._overviews:
            ids = self.db.sql("SELECT doc_id FROM _history.latest_devices").to_arrow_table()[0]
            state = self.history.state(step, check_files=self.snapshot.report.is_local)
            counts, problems = overview_of(state, pl.Series(ids), scratch_folder_of(self))
            table = f"chosen_{step.key}"
            self.db.register(table, problems.cast({pl.Categorical: pl.String}).to_arrow())
            self._overviews[step] = counts, table
        return self._overviews[step]

    def state_rows(self, table: StateTable, steps: Sequence[Name]) -> str:
        self.history.read_markers(steps)
        states = [self.history.state(step, check_files=False) for step in reversed(steps)]
        return state_rows(table, states)

    def rows(self, query: str, **parameters: object) -> list[Row]:
        result = self.db.execute(query, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def table(self, query: str) -> Table:
        """Reads all that it needs of the report before it returns. The rows may spill."""
        self.db.execute(f"CREATE TEMP TABLE answer AS {query}")
        return table_of(self.db.execute("FROM answer"))

    def may_miss_moved_targets(self, days: int) -> bool:
        """Whether a run of the last `days` days, or the one before those, kept only deviations."""
        last = self.totals["last_thinned"]
        return last is not None and (self.run_date - last).days < days

    def moves(self) -> str:
        """Returns a query for each path at which a target has followed most of a group of peers."""
        rows = f"FROM ({run_rows(self.snapshot.runs[-1], PEER_PATHS)}) WHERE change = 'moved'"
        if self.where and self.manifest.peers:
            group = f"[labels[name] FOR name IN {list_literal(self.manifest.peers.by)}::VARCHAR[]]"
            rows += f" AND map_values(labels) IN (SELECT {group} FROM _history.latest_devices)"
        return f"""SELECT path, count(*) AS groups, sum(agreeing)::BIGINT AS devices
            FROM ({rows}) GROUP BY path"""

    def chosen(self, rows: str) -> str:
        """Takes and returns something to select from, which has a `doc_id`. `rejects` is chosen."""
        devices = "_history.latest_devices"
        return f"(FROM {rows} SEMI JOIN {devices} USING (doc_id))" if self.where else rows

    def views(self, wanted: Container[str]) -> str:
        return script(self._tables(), self._states(), WHEN_USED)

    def _tables(self) -> dict[str, str]:
        runs = self.snapshot.runs[-1:]
        rejects = self._table("rejects", REJECTS.sql_types, runs)
        if self.where:
            # A record that lacks a label may be of a chosen device, so it counts. But it may be of
            # another owner's, so it is not to be shown.
            labels = "map_concat(coalesce(rejects.labels, MAP {}), coalesce(known_labels, MAP {}))"
            matches = self._matches(labels)
            rejects = f"""SELECT rejects.*, ({matches}) IS NULL AS lacks_a_label
                FROM ({rejects}) rejects LEFT JOIN ({self._devices}) USING (doc_id)
                WHERE ({matches}) IS NOT FALSE"""
        else:
            rejects = f"SELECT *, false AS lacks_a_label FROM ({rejects})"
        documents = self._table("documents", DOCUMENTS.sql_types, runs)
        return {"documents": documents, "rejects": rejects}

    def _states(self) -> Mapping[str, str]:
        devices, drift = self._devices, state_rows(DRIFT, [self.state])
        if self.where:
            self._require_a_match()
            is_chosen = self._matches("known_labels")
            devices, drift = f"FROM ({devices}) WHERE {is_chosen}", self.chosen(f"({drift})")
        problems = state_rows(PROBLEMS, [self.state])
        return {"latest_devices": devices, "latest_drift": drift, "all_problems": problems}

    @cached_property
    def _devices(self) -> str:
        return state_rows(DEVICES, [self.state])

    def _matches(self, labels: str) -> str:
        """Returns the condition of `where` on a map. It is NULL if a missing label would decide."""
        return " AND ".join(
            f"{labels}[{literal(name)}] IN {list_literal(values)}"
            for name, values in self.where.items()
        )

    def _require_a_match(self) -> None:
        known = f"FROM ({self._devices}) WHERE presence <> 'gone'"
        matching = f"{known} AND {self._matches('known_labels')} LIMIT 1"
        if self.db.execute(matching).fetchall():
            return
        found = self.db.execute(
            f"""SELECT entry.key, list(DISTINCT entry.value ORDER BY entry.value)[:{_VALUES_SHOWN}]
            FROM (SELECT unnest(map_entries(known_labels)) AS entry {known})
            GROUP BY 1 ORDER BY 1"""
        ).fetchall()
        labels = {name: ", ".join(values) for name, values in found}
        if labels.keys() >= self.where.keys():
            hint = "; ".join(f"{name} has values such as {labels[name]}" for name in self.where)
        else:
            hint = f"its labels are {', '.join(labels)}" if labels else "none has a label"
        raise UsageError(f"no device of {self.run_date} matches --where; {hint}")


def ask(
    report: Location,
    wanted: date | None,
    where: Where,
    question: Callable[[DateReader], Result],
    warn: Warn,
) -> Result:
    """Asks about one date; for None, the newest. The history is cut at a damaged older date."""

    def answer(snapshot: Snapshot, damage: DamagedDateError | None = None) -> Result:
        # Nothing can store a history that is cut, so that is not advised.
        reader = DateReader(snapshot, where, (lambda _: None) if damage else warn, damage)
        try:
            with reader.opened():
                result = question(reader)
        except DamagedDateError as error:
            if error.run_date >= reader.run_date or snapshot.is_outdated():
                raise
            return answer(snapshot.after(error.run_date), error)
        if damage:
            warn(f"the history is cut, as {damage}")
        return result

    return read_report(report, lambda snapshot: answer(snapshot.until(wanted)))
