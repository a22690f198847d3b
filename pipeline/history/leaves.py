"""Picks out of a date's leaves the few that a step needs."""

from contextlib import suppress

import msgspec

from pipeline.base.report_format import Counts, DamagedDateError, Manifest
from pipeline.base.tables import LEAVES
from pipeline.history.database import Database, explaining_failures, no_rows, run_rows, sql_file
from pipeline.history.masking import Exposure, masked
from pipeline.history.snapshot import Run, Snapshot

MOST_SIFTED = 1_200_000
"""So many leaves take about 250 MB."""
_VALUES = "doc_id, path, status, target_type, target_value, observed_type, observed_value"


def look_back(db: Database, tonight: Manifest, snapshot: Snapshot, so_far: Exposure) -> list[str]:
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
        try:
            manifest = run.require_whole()
            with explaining_failures(db, snapshot):
                new = f"(FROM new_deviations WHERE seen_before = '{run.run_date}')"
                rows = f"""SELECT {_VALUES} FROM ({sifted(db, run, new)})
                    SEMI JOIN {new} USING (doc_id, path) WHERE NOT deviates"""
                exposure = msgspec.structs.replace(so_far, hidden=manifest.secrets)
                rows = masked(db, rows, exposure, tonight.secrets, f"FROM {new}")
                db.execute(f"INSERT INTO earlier_values {rows}")
        except DamagedDateError:
            if snapshot.is_outdated():
                raise
        else:
            with_every_leaf += [] if manifest.only_deviations else [str(run.run_date)]
    return with_every_leaf


def sifted(db: Database, run: Run, places: str, drift: Counts | None = None) -> str:
    """Returns a query for a date's leaves: at least those at `places` and, if counted, its drift.

    Mostly that is one in a hundred, which Polars picks out at under half of DuckDB's cost.
    """
    import polars as pl

    count = len(db.sql(f"FROM {places}")) + (drift.deviations + (drift.waived or 0) if drift else 0)
    if count > MOST_SIFTED or not run.report.is_local:
        return run_rows(run, LEAVES)
    doc_id, place = pl.col("doc_id"), pl.col("doc_id").hash(1) ^ pl.col("path").hash(2)
    wanted = pl.DataFrame(db.sql(f"SELECT doc_id, path FROM {places}").to_arrow_table())
    keep = doc_id.is_between(*wanted.select(first=doc_id.min(), last=doc_id.max()))
    keep &= place.is_in(wanted.select(place.implode()).to_series())
    if drift:
        keep |= pl.col("deviates") | (pl.col("waiver").is_not_null() if drift.waived else False)
    columns = pl.all() if drift else pl.col(*_VALUES.split(", "), "deviates")
    files = [(run.folder / name).path for name in run.files_of(LEAVES.name)]
    # If a file is damaged, DuckDB will tell which.
    with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        rows = pl.scan_parquet(files, glob=False, hive_partitioning=False).filter(keep)
        db.register(name := f"sifted_{run.digest}", rows.select(columns).collect().to_arrow())
        known = ", ".join(LEAVES.sql_types)
        return f"SELECT {known} FROM ({no_rows(LEAVES.sql_types)} UNION ALL BY NAME FROM {name})"
    return run_rows(run, LEAVES)
