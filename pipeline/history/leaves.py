"""Picks out of a date's leaves, and out of earlier dates, the little that a step needs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from uuid import uuid4

from pipeline.base.report_format import Counts, DamagedDateError, Manifest
from pipeline.base.sql_text import sql_file
from pipeline.base.storage import Location
from pipeline.base.tables import LEAVES, PEER_PATHS
from pipeline.history.snapshot import Run, Snapshot
from pipeline.report.database import Database, explaining_failures, no_rows, run_rows, scan

if TYPE_CHECKING:
    import polars as pl

MOST_SIFTED = 3_000_000
"""The ids and paths of so many leaves take about 200 MB."""
_ROW_GROUP = 16_384
"""DuckDB holds a whole row group at once, and values may be long."""
_FEW = 100
"""The range of so few ids may rule out whole row groups. Else testing it only costs time."""
_PEER_TARGETS = {
    **dict.fromkeys(("doc_id", "path", "agreed", "target_change", "accepted"), "VARCHAR"),
    **dict.fromkeys(("peers", "agreeing"), "BIGINT"),
    "last_agreed": "DATE",
    "held_nothing": "BOOLEAN",
}
_VALUES = "doc_id, path, status, target_type, target_value, observed_type, observed_value"


def look_back(db: Database, snapshot: Snapshot, scratch: Location) -> list[str]:
    """Fills `earlier_values`: what each new deviation was when its device was last seen.

    The state has no rows in tolerance, so these come from that date's leaves. If it is pruned or
    damaged, the deviation has no cause. Returns the dates read that left out no leaf.
    """
    db.execute(f"CREATE TABLE new_deviations AS {sql_file('history/new_deviations')}")
    db.execute(f"CREATE TABLE earlier_values AS SELECT {_VALUES} FROM leaves LIMIT 0")
    wanted = {
        day for (day,) in db.sql("SELECT DISTINCT seen_before FROM new_deviations").fetchall()
    }
    with_every_leaf = []
    for run in (run for run in snapshot.runs if run.run_date in wanted):
        with _unless_damaged(db, snapshot):
            manifest = run.require_whole()
            new = f"(FROM new_deviations WHERE seen_before = '{run.run_date}')"
            rows = f"""SELECT {_VALUES} FROM ({sifted(db, run, new, scratch)})
                SEMI JOIN {new} USING (doc_id, path) WHERE NOT deviates"""
            db.execute(f"INSERT INTO earlier_values {rows}")
            with_every_leaf += [] if manifest.only_deviations else [str(run.run_date)]
    return with_every_leaf


def find_followers(db: Database, snapshot: Snapshot, run: Run, scratch: Location) -> None:
    """Fills `followed_at_once`: the devices that met a rollout's target on the night that it moved.

    They never deviate, so only the leaves of this date and the one before can tell of them.
    """
    db.execute(f"CREATE TABLE rollouts AS {sql_file('history/rollouts')}")
    db.execute("CREATE TABLE followed_at_once (problem_id VARCHAR, doc_id VARCHAR)")
    paths = [path for (path,) in db.sql("SELECT DISTINCT path FROM rollouts").fetchall()]
    before = [earlier for earlier in snapshot.runs if earlier.run_date < run.run_date]
    if not (paths and before):
        return
    with _unless_damaged(db, snapshot):
        if before[-1].require_whole().only_deviations:
            return
        for view, source in {"targets": run, "earlier_targets": before[-1]}.items():
            db.execute(f"CREATE VIEW {view} AS {_targets_at(source, paths, scratch)}")
        query = sql_file("history/followed_at_once")
        db.execute(f"INSERT INTO followed_at_once {query}", [before[-1].run_date])


def find_peer_targets(db: Database, run: Run, manifest: Manifest) -> None:
    """Makes `peer_targets`: what `leaves` does not say of a target that came from peers."""
    if manifest.peers:
        db.execute(f"CREATE VIEW peer_paths AS {run_rows(run, PEER_PATHS)}")
        query = sql_file("history/peer_targets")
        db.execute(f"CREATE TABLE peer_targets AS {query}", [manifest.peers.by])
    else:
        db.execute(f"CREATE VIEW peer_targets AS {no_rows(_PEER_TARGETS)}")


@contextmanager
def _unless_damaged(db: Database, snapshot: Snapshot) -> Iterator[None]:
    """The block reads an earlier date. If that is damaged, the step does without it."""
    try:
        with explaining_failures(db, snapshot):
            yield
    except DamagedDateError:
        if snapshot.is_outdated():
            raise


def sifted(
    db: Database, run: Run, places: str, scratch: Location, drift: Counts | None = None
) -> str:
    """Returns a query with a date's leaves at `places` and, if counted, its drift; maybe more."""
    import polars as pl

    count = len(db.sql(f"FROM {places}")) + (drift.deviations + (drift.waived or 0) if drift else 0)
    if count > MOST_SIFTED:
        return run_rows(run, LEAVES)
    doc_id, place = pl.col("doc_id"), pl.col("doc_id").hash(1) ^ pl.col("path").hash(2)
    wanted = pl.DataFrame(db.sql(f"SELECT doc_id, path FROM {places}").to_arrow_table())
    keep = place.is_in(wanted.select(place.implode()).to_series())
    if len(wanted) <= _FEW:
        keep &= doc_id.is_between(*wanted.select(first=doc_id.min(), last=doc_id.max()))
    if drift:
        keep |= pl.col("deviates") | (pl.col("waiver").is_not_null() if drift.waived else False)
    columns = pl.all() if drift else pl.col(*_VALUES.split(", "), "deviates")
    return _picked(run, keep, columns, scratch)


def _targets_at(run: Run, paths: list[str], scratch: Location) -> str:
    import polars as pl

    columns = pl.col("doc_id", "path", "target_value", "status")
    return _picked(run, pl.col("path").is_in(paths), columns, scratch)


def _picked(run: Run, keep: "pl.Expr", columns: "pl.Expr", scratch: Location) -> str:
    """Mostly one leaf in a hundred is kept, which Polars picks out at under half of DuckDB's cost.

    The rows go to a file, as in memory they would hold on to the pages that they came from.
    Polars reads only from a disk. There too, if a file is damaged, DuckDB has to tell which.
    """
    import polars as pl

    if run.report.is_local:
        files = [run.file(name).path for name in run.files_of(LEAVES.name)]
        picked = scratch / f"{uuid4().hex}.parquet"
        with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            rows = pl.scan_parquet(files, glob=False, hive_partitioning=False).filter(keep)
            rows.select(columns).sink_parquet(
                picked.path, compression="lz4", statistics=False, row_group_size=_ROW_GROUP
            )
            return scan([picked], LEAVES.sql_types)
    return run_rows(run, LEAVES)
