"""What a step has to know of the peers' agreement. The SQL is in `sql/history/peers/`.

Under peers, a path with no row may be one on which the group says nothing. The step would else take
it for a path that neither side has.
"""

from string import Template

from pipeline.base.report_format import Manifest
from pipeline.base.sql_text import list_literal, sql_file
from pipeline.base.tables import DOCUMENTS, PEER_PATHS
from pipeline.history.database import Database, no_rows, run_rows
from pipeline.history.snapshot import Run

_PLACE = {"doc_id": "VARCHAR", "path": "VARCHAR"}
AGREEMENTS = _PLACE | {"agreed": "VARCHAR", "peers": "BIGINT", "agreeing": "BIGINT"}

_DRIFT = """(
    SELECT doc_id, path FROM leaves WHERE deviates OR waiver IS NOT NULL
    UNION SELECT doc_id, path FROM earlier_drift
)"""


def find_agreements(db: Database, run: Run, manifest: Manifest) -> None:
    """Makes `agreements`, for the drift of this date and the one before, and `undecided`."""
    if manifest.peers:
        db.execute(f"CREATE TABLE agreements AS {agreements(run, manifest, _DRIFT)}")
        db.execute(f"CREATE TABLE undecided AS {_query('undecided')}")
    else:
        db.execute(f"CREATE VIEW agreements AS {no_rows(AGREEMENTS)}")
        db.execute(f"CREATE VIEW undecided AS {no_rows(_PLACE | {'was_gone': 'BOOLEAN'})}")


def agreements(run: Run, manifest: Manifest, wanted: str) -> str:
    """`wanted` has a `doc_id` and a `path`. The run has to be one with peers."""
    return _query(
        "agreements",
        wanted=wanted,
        by=list_literal(_labels_of(manifest)),
        documents=run_rows(run, DOCUMENTS),
        agreed_paths=_agreed_paths(run),
    )


def splits(run: Run, manifest: Manifest, before: Run) -> str | None:
    """Returns None if the date before had other groups, or none."""
    earlier = before.require_whole()
    if not earlier.peers or _labels_of(earlier) != _labels_of(manifest):
        return None
    return _query(
        "splits",
        tonight=_agreed_paths(run),
        earlier=_agreed_paths(before),
        has_same_rules=str(manifest.rules_hash == earlier.rules_hash),
    )


def _labels_of(manifest: Manifest) -> list[str]:
    return manifest.peers.by if manifest.peers else []


def _agreed_paths(run: Run) -> str:
    return _query("agreed_paths", peer_paths=run_rows(run, PEER_PATHS))


def _query(name: str, **terms: str) -> str:
    """The comments are left out, as they name the terms too."""
    lines = sql_file(f"history/peers/{name}").splitlines()
    return Template("\n".join(line for line in lines if not line.startswith("--"))).substitute(
        terms
    )
