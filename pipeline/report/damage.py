"""Finds the date that is to blame when a report's files are gone or damaged."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import duckdb

from pipeline.base.report_format import MANIFEST, DamagedDateError, Manifest
from pipeline.base.storage import REQUESTS_AT_ONCE, Location
from pipeline.history.database import file_literal
from pipeline.history.snapshot import Run, Snapshot

_PARQUET_MARK = b"PAR1"


def require_whole(run: Run) -> Manifest:
    """Returns the manifest of a run whose files are all there, and end as Parquet files do."""
    if run.manifest is None:
        raise run.damage(MANIFEST)
    with ThreadPoolExecutor(1 if run.report.is_local else REQUESTS_AT_ONCE) as pool:
        names = [name for name in run.files if name.endswith(".parquet")]
        are_whole = pool.map(_ends_as_parquet, (run.folder / name for name in names))
        for name, is_whole in zip(names, are_whole, strict=True):
            if not is_whole:
                raise run.damage(name)
    return run.manifest


def damage_behind(
    error: duckdb.Error, snapshot: Snapshot, db: duckdb.DuckDBPyConnection
) -> DamagedDateError | None:
    """Returns the damage that made DuckDB fail, if it was damage."""
    files = [(run, name) for run in reversed(snapshot.runs) for name in run.files]
    suspects = [(run, name) for run, name in files if (run.folder / name).path in str(error)]
    if not suspects and type(error) is duckdb.Error:
        # For a broken footer or page header, DuckDB names neither the file nor a kind of error.
        suspects = [(run, name) for run, name in files if name not in run.gone]
    return next((run.damage(name) for run, name in suspects if _fails(run.folder / name, db)), None)


def _fails(file: Location, db: duckdb.DuckDBPyConnection) -> bool:
    try:
        db.execute(f"SELECT max(hash(rows)) FROM read_parquet({file_literal(file)}) rows")
    except duckdb.Error:
        return True
    return False


def _ends_as_parquet(file: Location) -> bool:
    with suppress(FileNotFoundError), file.open(read_ahead=False) as stream:
        stream.seek(max(stream.seek(0, 2) - len(_PARQUET_MARK), 0))
        return stream.read() == _PARQUET_MARK
    return False
