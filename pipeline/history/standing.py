"""How a fleet stands on a date: each known device conforms, drifts, or was not judged."""

from dataclasses import dataclass, fields
from string import Template
from typing import TYPE_CHECKING

from pipeline.base.figures import percent
from pipeline.base.sql_text import sql_file

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

NOT_JUDGED = ("silent", "absent", "rejected", "untargeted")
"""The reasons why a known device is not judged, as `sightings.presence` has them."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Counts of devices. `sql/history/standings.sql` defines them for every reader."""

    conforming: int
    drifting: int
    not_judged: int | None
    """None only for a run that could not store its history, and so cannot tell who is absent."""
    silent: int
    absent: int
    rejected: int
    untargeted: int
    judged: int
    """The conforming and the drifting."""
    seen: int
    """The judged and the untargeted."""
    documents: int
    """The seen and the silent."""
    seen_conforming_share: float | None

    def in_words(self) -> str:
        """As in `3 conforming (75% of the 4 judged), 1 drifting, 2 not judged (2 silent)`."""
        share = f" ({percent(self.conforming, self.judged)} of the {self.judged:,} judged)"
        count = "an unknown number" if self.not_judged is None else f"{self.not_judged:,}"
        why = f" ({self.reasons(*NOT_JUDGED)})" if self.not_judged else ""
        return (
            f"{self.conforming:,} conforming{share if self.judged else ''},"
            f" {self.drifting:,} drifting, {count} not judged{why}"
        )

    def reasons(self, *kinds: str) -> str:
        """As in `5 silent, 1 rejected`. A kind with no device is left out."""
        counts = ((getattr(self, kind), kind) for kind in kinds)
        return ", ".join(f"{count:,} {kind}" for count, kind in counts if count)


def standings(devices: str = "_history.all_devices") -> str:
    """Returns a query with a row for each `run_date` of some rows of the history's devices."""
    return Template(sql_file("history/standings")).substitute(devices=devices)


def standing_in(db: "DuckDBPyConnection", devices: str = "_history.latest_devices") -> Standing:
    """`devices` are those of one date."""
    names = [field.name for field in fields(Standing)]
    (row,) = db.execute(f"SELECT {', '.join(names)} FROM ({standings(devices)}\n)").fetchall()
    return Standing(**dict(zip(names, row, strict=True)))
