"""What the page shows: the worst of each kind, and how many there are in all."""

from collections import defaultdict
from datetime import date
from typing import Any, NamedTuple

import duckdb

Row = dict[str, Any]

DATES_IN_THE_TREND = 90
_WORST_FIRST = "allowance_used DESC NULLS LAST, doc_id, path"
_LEAF = (
    "path, status, target_value, observed_value, target_type, observed_type, delta, allowed, unit"
)

_SECTIONS = {
    "new": (
        f"""SELECT doc_id, {_LEAF}, allowance_used FROM deviating
        SEMI JOIN (FROM changes WHERE change = 'new') USING (doc_id, path)""",
        _WORST_FIRST,
        100,
    ),
    "fixed": (
        "SELECT doc_id, path, previous_status FROM changes WHERE change = 'fixed'",
        "ALL",
        100,
    ),
    "absent": (
        "SELECT doc_id, labels, reject_reason, silent FROM absent_documents WHERE run_date = $date",
        "doc_id",
        100,
    ),
    "paths": (
        "FROM path_summary WHERE run_date = $date AND deviations > 0",
        "deviations DESC, path",
        40,
    ),
    "labels": (
        "FROM label_summary WHERE run_date = $date",
        "conforming_share, documents DESC, label, value",
        40,
    ),
    "documents": (
        "SELECT doc_id, deviations, labels FROM documents WHERE run_date = $date AND NOT conforms",
        "deviations DESC, doc_id",
        30,
    ),
    "rejects": ("FROM rejects WHERE run_date = $date", "source, record", 100),
}
_LEAVES_A_DOCUMENT = 20


class Section(NamedTuple):
    rows: list[Row]
    total: int


class Content:
    def __init__(self, db: duckdb.DuckDBPyConnection, run_date: date) -> None:
        self._db, self._date = db, run_date
        for name, view in (("changes", "drift_changes"), ("deviating", "deviations")):
            self._rows(f"CREATE TEMP TABLE {name} AS FROM {view} WHERE run_date = $date")

    def gather(self, thinning: int) -> dict[str, Any]:
        """Everything for the template, with `thinning` times fewer rows than usual."""
        sections = {
            name: self._section(query, order, max(limit // thinning, 1))
            for name, (query, order, limit) in _SECTIONS.items()
        }
        runs = self._section(
            "FROM runs JOIN previous_runs USING (run_date) WHERE run_date <= $date",
            "run_date DESC",
            DATES_IN_THE_TREND,
        )
        (manifest,) = self._rows("SELECT warnings FROM manifests WHERE run_date = $date")
        changes = self._rows("SELECT change, count(*) AS leaves FROM changes GROUP BY change")
        return {
            **sections,
            "runs": runs,
            "warnings": Section(manifest["warnings"][: 20 // thinning], len(manifest["warnings"])),
            "changes": {row["change"]: row["leaves"] for row in changes},
            "leaves": self._leaves(
                sections["documents"].rows, max(_LEAVES_A_DOCUMENT // thinning, 1)
            ),
        }

    def _section(self, query: str, order: str, limit: int) -> Section:
        (counted,) = self._rows(f"SELECT count(*) AS total FROM ({query})")
        return Section(
            self._rows(f"FROM ({query}) ORDER BY {order} LIMIT {limit}"), counted["total"]
        )

    def _leaves(self, documents: list[Row], limit: int) -> dict[str, list[Row]]:
        rows = self._rows(
            f"""SELECT doc_id, {_LEAF}, allowance_used FROM deviating
            WHERE list_contains($ids::VARCHAR[], doc_id)
            QUALIFY row_number() OVER (PARTITION BY doc_id ORDER BY {_WORST_FIRST}) <= {limit}
            ORDER BY {_WORST_FIRST}""",
            ids=[document["doc_id"] for document in documents],
        )
        by_document = defaultdict(list)
        for row in rows:
            by_document[row["doc_id"]].append(row)
        return by_document

    def _rows(self, query: str, **parameters: object) -> list[Row]:
        result = self._db.execute(
            query, parameters | ({"date": self._date} if "$date" in query else {})
        )
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
