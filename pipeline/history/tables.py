"""The tables of a state, each a Parquet file. `sql/history/` says what their rows are."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

import msgspec

from pipeline.base.storage import Location
from pipeline.base.tables import LEAVES
from pipeline.history.database import Database, literal, scan
from pipeline.history.masking import Exposure

State = Mapping[str, Location]

VERSION = 2
"""Raise it when a step gives other results than before. Stored steps are then taken again."""

_EPISODE = {"since": "DATE", "runs": "BIGINT", "may_be_older": "BOOLEAN"}
_LABELS = "MAP(VARCHAR, VARCHAR)"
CARRIED = LEAVES.sql_types | _EPISODE

COLUMNS = {
    "devices": {
        **dict.fromkeys(("doc_id", "presence", "rules_hash"), "VARCHAR"),
        **dict.fromkeys(("seen", "conforms", "has_same_rules", "own_rules"), "BOOLEAN"),
        **dict.fromkeys(("labels", "silent_labels", "seen_labels", "known_labels"), _LABELS),
        **dict.fromkeys(("seen_before", "last_seen", "last_reported"), "DATE"),
        "deviations": "BIGINT",
    },
    "drift": {
        **CARRIED,
        **dict.fromkeys(("change", "cause", "previous_status", "previous_severity"), "VARCHAR"),
        **dict.fromkeys(("previous_target_value", "previous_observed_value"), "VARCHAR"),
    },
    "episodes": {"doc_id": "VARCHAR", "path": "VARCHAR", "closed": "DATE", **_EPISODE},
    "notes": {
        "start": "DATE",
        **dict.fromkeys(("rules_hash", "exposure", "masked_for"), "VARCHAR"),
    },
}


class Notes(NamedTuple):
    """The one row that a state has about itself."""

    start: date
    """The first date that went into it."""
    rules_hash: str
    exposure: Exposure
    masked_for: str
    """The digest of the run whose secrets it hides."""

    @classmethod
    def read(cls, db: Database, file: Location) -> "Notes":
        ((start, rules, exposure, run),) = db.execute(scan([file], COLUMNS["notes"])).fetchall()
        return cls(start, rules, msgspec.json.decode(exposure, type=Exposure), run)

    def query(self) -> str:
        exposure = msgspec.json.encode(self.exposure, order="sorted").decode()
        texts = ", ".join(map(literal, [self.rules_hash, exposure, self.masked_for]))
        return f"FROM (VALUES (DATE '{self.start}', {texts})) notes({', '.join(self._fields)})"
