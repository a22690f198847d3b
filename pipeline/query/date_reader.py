"""Opens one date of a report for `summary`, `problems`, `show`, the page and the gate."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, TypeVar

from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.standing import Standing
from pipeline.history.state_folders import State, StateName
from pipeline.history.tables import DEVICES, DRIFT, PROBLEMS, TOTALS
from pipeline.query.connection import DEFER_BINDING, QueryResult, ReportReader, Warn, stream_result
from pipeline.query.database import limit_threads, scan_run
from pipeline.query.views import create_views_sql, scan_states
from pipeline.report.format import DamagedDateError
from pipeline.report.tables import DOCUMENTS, PEER_PATHS, REJECTS, Table
from pipeline.support.errors import UsageError
from pipeline.support.sql import list_literal, literal
from pipeline.support.storage import Location, make_scratch_folder

Result = TypeVar("Result")
Row = dict[str, Any]
Where = Mapping[str, Sequence[str]]
"""The labels of `--where`. A device is chosen if it has one of the values of each label."""

_VALUES_SHOWN = 10
_SEVERITY_RANK = """CREATE MACRO severity_rank(severity) AS
    CASE severity WHEN 'critical' THEN 3 WHEN 'major' THEN 2 WHEN 'minor' THEN 1 END"""


class DateReader(ReportReader):
    """A database with views over a snapshot's last date, limited to the devices of `where`."""

    def __init__(
        self, snapshot: Snapshot, where: Where, warn: Warn, damage: DamagedDateError | None = None
    ) -> None:
        """`damage` is the error of a damaged older date, if the history was cut there."""
        self.run_date, self.manifest = (
            snapshot.runs[-1].run_date,
            snapshot.runs[-1].require_intact(),
        )
        self.where, self.damage = where, damage
        self.damaged_date = damage.run_date if damage else None
        self._overviews: dict[StateName, tuple[Row, str]] = {}
        super().__init__(snapshot, warn)
        limit_threads(self.db, snapshot.report, self.manifest.counts)
        self.db.execute(f"CREATE MACRO tonight() AS DATE '{self.run_date}'; {_SEVERITY_RANK}")
        self.steps = self.history.steps_up_to(self.history.steps[self.run_date])

    @cached_property
    def state(self) -> State:
        """The date's state. In a bucket its files go unchecked, as that would download them."""
        return self.history.state(self.steps[-1], check_files=self.snapshot.report.is_local)

    @cached_property
    def totals(self) -> Row:
        """The state's one row of `TOTALS`, whose counts are of the whole fleet."""
        return self.fetch_rows(scan_states(TOTALS, [self.state]))[0]

    @cached_property
    def standing(self) -> Standing:
        if not self.where:
            return Standing.from_totals(self.totals)
        counts = "SELECT presence, conforms, count(*) FROM _history.latest_devices GROUP BY ALL"
        return Standing.of(self.db.execute(counts).fetchall())

    def load_overview(self) -> Row:
        """Returns the totals of the chosen devices, and limits the view `problems` to them."""
        if not self.where:
            return self.totals
        counts, problems = self._compute_overview(self.steps[-1])
        self.db.execute(
            "CREATE OR REPLACE VIEW _history.all_problems AS"
            f" SELECT tonight() AS run_date, * FROM {problems}"
        )
        return self.totals | counts

    def problems_sql(self, step: StateName) -> str:
        """Returns a query for the `PROBLEMS` of any date, counted over the chosen devices."""
        if self.where:
            return f"FROM {self._compute_overview(step)[1]}"
        return self.scan_states(PROBLEMS, [step])

    def _compute_overview(self, step: StateName) -> tuple[Row, str]:
        """Returns the counts of the chosen devices, and the name of a table of their problems."""
        import polars as pl

        from pipeline.history.overview import compute_overview

        if step not in self._overviews:
            ids = self.db.sql("SELECT doc_id FROM _history.latest_devices").to_arrow_table()[0]
            state = self.history.state(step, check_files=self.snapshot.report.is_local)
            counts, problems = compute_overview(state, pl.Series(ids), make_scratch_folder(self))
            table = f"chosen_{step.key}"
            self.db.register(table, problems.cast({pl.Categorical: pl.String}).to_arrow())
            self._overviews[step] = counts, table
        return self._overviews[step]

    def scan_states(self, table: Table, steps: Sequence[StateName]) -> str:
        self.history.read_markers(steps)
        states = [self.history.state(step, check_files=False) for step in reversed(steps)]
        return scan_states(table, states)

    def fetch_rows(self, query: str, **parameters: object) -> list[Row]:
        result = self.db.execute(query, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def materialize(self, query: str) -> QueryResult:
        """Runs a query to its end, into a table that can spill, and then streams the rows."""
        self.db.execute(f"CREATE TEMP TABLE answer AS {query}")
        return stream_result(self.db.execute("FROM answer"))

    def may_miss_moved_targets(self, days: int) -> bool:
        """Whether a run in the last `days` days, or the run before them, kept only deviations."""
        last = self.totals["last_thinned"]
        return last is not None and (self.run_date - last).days < days

    def moved_paths_sql(self) -> str:
        """Returns a query for each path at which a target has followed most of a group of peers."""
        rows = f"FROM ({scan_run(self.snapshot.runs[-1], PEER_PATHS)}) WHERE change = 'moved'"
        if self.where and self.manifest.peers:
            group = f"[labels[name] FOR name IN {list_literal(self.manifest.peers.by)}::VARCHAR[]]"
            rows += f" AND map_values(labels) IN (SELECT {group} FROM _history.latest_devices)"
        return f"""SELECT path, count(*) AS groups, sum(agreeing)::BIGINT AS devices
            FROM ({rows}) GROUP BY path"""

    def filter_devices(self, rows: str) -> str:
        """Limits a table or subquery to the chosen devices. `rejects` is filtered already."""
        devices = "_history.latest_devices"
        return f"(FROM {rows} SEMI JOIN {devices} USING (doc_id))" if self.where else rows

    def views_sql(self, wanted: Container[str]) -> str:
        return create_views_sql(self._table_queries(), self._state_queries(), DEFER_BINDING)

    def _table_queries(self) -> dict[str, str]:
        runs = self.snapshot.runs[-1:]
        rejects = self._table_query("rejects", REJECTS.sql_types, runs)
        if self.where:
            # A record that lacks a label may be of a chosen device, so it is counted. But it may be
            # of another owner's device, so it must not be shown.
            labels = "map_concat(coalesce(rejects.labels, MAP {}), coalesce(known_labels, MAP {}))"
            matches = self._label_condition(labels)
            rejects = f"""SELECT rejects.*, ({matches}) IS NULL AS lacks_a_label
                FROM ({rejects}) rejects LEFT JOIN ({self._all_devices}) USING (doc_id)
                WHERE ({matches}) IS NOT FALSE"""
        else:
            rejects = f"SELECT *, false AS lacks_a_label FROM ({rejects})"
        documents = self._table_query("documents", DOCUMENTS.sql_types, runs)
        return {"documents": documents, "rejects": rejects}

    def _state_queries(self) -> Mapping[str, str]:
        devices, drift = self._all_devices, scan_states(DRIFT, [self.state])
        if self.where:
            self._require_a_match()
            devices = f"FROM ({devices}) WHERE {self._label_condition('known_labels')}"
            drift = self.filter_devices(f"({drift})")
        problems = scan_states(PROBLEMS, [self.state])
        return {"latest_devices": devices, "latest_drift": drift, "all_problems": problems}

    @cached_property
    def _all_devices(self) -> str:
        return scan_states(DEVICES, [self.state])

    def _label_condition(self, labels: str) -> str:
        """Returns `where` as SQL on a map of labels. It is NULL if a missing label would decide."""
        return " AND ".join(
            f"{labels}[{literal(name)}] IN {list_literal(values)}"
            for name, values in self.where.items()
        )

    def _require_a_match(self) -> None:
        known = f"FROM ({self._all_devices}) WHERE presence <> 'gone'"
        matching = f"{known} AND {self._label_condition('known_labels')} LIMIT 1"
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


def query_date(
    report: Location,
    wanted: date | None,
    where: Where,
    question: Callable[[DateReader], Result],
    warn: Warn,
) -> Result:
    """Calls `question` with a reader of the `wanted` date, or of the newest for None.

    If an older date turns out to be damaged, it starts again with only the dates after that one.
    """

    def answer(snapshot: Snapshot, damage: DamagedDateError | None = None) -> Result:
        # `refresh` cannot store a history that is cut, so the warning that advises it is dropped.
        reader = DateReader(snapshot, where, (lambda _: None) if damage else warn, damage)
        try:
            with reader.open():
                result = question(reader)
        except DamagedDateError as error:
            if error.run_date >= reader.run_date or snapshot.is_outdated():
                raise
            return answer(snapshot.after(error.run_date), error)
        if damage:
            warn(f"the history is cut, as {damage}")
        return result

    return read_report(report, lambda snapshot: answer(snapshot.until(wanted)))
