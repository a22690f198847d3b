"""The tables of a state, each a Parquet file. `sql/history/` says what their rows are."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from pipeline.base.report_format import Manifest
from pipeline.base.sql_text import literal
from pipeline.base.storage import Location
from pipeline.base.tables import LEAVES
from pipeline.history.snapshot import Run
from pipeline.report.database import Database, scan

State = Mapping[str, Location]

VERSION = 3
"""Raise it when a step gives other results than before. Stored steps are then taken again."""

_EPISODE = {"since": "DATE", "runs": "BIGINT", "may_be_older": "BOOLEAN", "problem_id": "VARCHAR"}
_LABELS = "MAP(VARCHAR, VARCHAR)"
_OF_PEERS = {"peers": "BIGINT", "agreeing": "BIGINT", "last_agreed": "DATE"}
CARRIED = LEAVES.sql_types | _EPISODE | _OF_PEERS | {"opened_by": "VARCHAR", "size": "DOUBLE"}

COLUMNS = {
    "devices": {
        **dict.fromkeys(("doc_id", "presence", "rules_hash"), "VARCHAR"),
        **dict.fromkeys(("seen", "conforms", "has_same_rules", "own_rules", "was_gone"), "BOOLEAN"),
        **dict.fromkeys(("labels", "silent_labels", "seen_labels", "known_labels"), _LABELS),
        **dict.fromkeys(("seen_before", "last_seen", "last_reported"), "DATE"),
        "deviations": "BIGINT",
    },
    "drift": {
        **CARRIED,
        **dict.fromkeys(("change", "cause", "previous_status", "previous_severity"), "VARCHAR"),
        **dict.fromkeys(("previous_target_value", "previous_observed_value"), "VARCHAR"),
        **dict.fromkeys(("previous_problem_id", "ending", "accepted"), "VARCHAR"),
        "previous_size": "DOUBLE",
    },
    "episodes": {"doc_id": "VARCHAR", "path": "VARCHAR", "closed": "DATE", **_EPISODE},
    "problems": {
        **dict.fromkeys(("problem_id", "state", "cause"), "VARCHAR"),
        **dict.fromkeys(("opened", "closed", "last_gain"), "DATE"),
        **dict.fromkeys(("reopenings", "endings", "by_device", "by_target", "by_rules"), "BIGINT"),
    },
    "former": {
        **dict.fromkeys(("problem_id", "doc_id", "path", "status"), "VARCHAR"),
        **dict.fromkeys(("target_value", "observed_value"), "VARCHAR"),
        "size": "DOUBLE",
        "left_on": "DATE",
    },
    "followers": {"problem_id": "VARCHAR", "doc_id": "VARCHAR"},
    "notes": {
        "start": "DATE",
        "rules_hash": "VARCHAR",
        "only_deviations": "BOOLEAN",
        "last_thinned": "DATE",
        "version": "BIGINT",
    },
}
_ADDED_IN = {"problems": 3, "former": 3, "followers": 3}
"""The `VERSION` that brought a table. What an earlier one kept of pruned dates lacks it."""


class Notes(NamedTuple):
    """The one row that a state has about itself."""

    start: date
    """The first date that went into it."""
    rules_hash: str
    only_deviations: bool = False
    last_thinned: date | None = None
    """The last date that kept only deviations or came after one, and may have missed a move."""
    version: int = VERSION

    @property
    def tables(self) -> list[str]:
        return [table for table in COLUMNS if _ADDED_IN.get(table, 0) <= self.version]

    def then(self, run: Run, manifest: Manifest) -> "Notes":
        may_miss_a_move = self.only_deviations or manifest.only_deviations
        return Notes(
            start=self.start,
            rules_hash=manifest.rules_hash,
            only_deviations=manifest.only_deviations,
            last_thinned=run.run_date if may_miss_a_move else self.last_thinned,
        )

    @classmethod
    def read(cls, db: Database, file: Location) -> "Notes":
        (row,) = db.execute(scan([file], COLUMNS["notes"])).fetchall()
        stored = dict(zip(COLUMNS["notes"], row, strict=True))
        stored["version"] = stored["version"] or 0
        return cls(**stored)

    def query(self) -> str:
        values = self._asdict() | {"version": VERSION}
        texts = {name: "NULL" if v is None else literal(str(v)) for name, v in values.items()}
        columns = (f"{texts[name]}::{type_} AS {name}" for name, type_ in COLUMNS["notes"].items())
        return f"SELECT {', '.join(columns)}"
