"""One step of the history: the state so far and one date give the next state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from string import Template
from tempfile import TemporaryDirectory

from pipeline.base.report_format import Manifest
from pipeline.base.sql_text import list_literal, literal, sql_file
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS, REJECTS
from pipeline.history.leaves import find_followers, find_peer_targets, look_back, sifted
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.tables import CARRIED, COLUMNS, Notes, State
from pipeline.report.database import (
    NO_HIVE,
    Database,
    OutOfMemoryError,
    ReportFiles,
    address,
    explaining_failures,
    fit_threads,
    no_rows,
    open_database,
    run_rows,
    scan,
)

ROWS_A_SHARE = 1_250_000
_MOST_SHARES = 32
"""Each share scans the leaves again, so past this it is cheaper to spill."""
_MEMORY = "400MiB"
"""Beyond this a step spills, and so needs about as much memory as the run before it."""
_MOST_MEMORY = "1GiB"
"""For a second try. Not everything can spill, least of all long values."""
_PARQUET = (
    "COMPRESSION zstd, COMPRESSION_LEVEL 1, DICTIONARY_SIZE_LIMIT 2048, ROW_GROUP_SIZE_BYTES '32MB'"
)
"""Building a dictionary of ids or values, only to give it up, takes a third of the writing."""
_PLACING = {
    **dict.fromkeys(("live_problems", "members"), "VIEW"),
    **dict.fromkeys(("unsettled", "traits", "grouped", "groups", "bundles"), "TABLE"),
    **dict.fromkeys(("assigned", "new_problems", "placed"), "TABLE"),
}
"""The files of `sql/history/placing/`, which give each deviation its problem, in their order."""


def next_state(state: State | None, run: Run, snapshot: Snapshot, folder: Location) -> State:
    """Writes into a local `folder`. The first date of a history has no state before it.

    `snapshot` has the dates of this history that are still there.
    """
    with suppress(OutOfMemoryError):
        return _step(state, run, snapshot, folder, _MEMORY)
    return _step(state, run, snapshot, folder, _MOST_MEMORY)


def _step(
    state: State | None, run: Run, snapshot: Snapshot, folder: Location, memory: str
) -> State:
    manifest = run.require_whole()
    with (
        TemporaryDirectory(dir=folder.path) as path,
        _carrying(state, run, manifest, snapshot, memory) as (db, notes),
    ):
        scratch = Location.of(path)
        db.execute(f"CREATE VIEW rejects AS {run_rows(run, REJECTS)}")
        leaves = sifted(db, run, "earlier_drift", scratch, manifest.counts)
        db.execute(f"CREATE VIEW leaves AS {leaves}")
        db.execute(sql_file("history/macros"))
        query = partial(step_query, run.run_date, manifest)
        files = {"devices": _write(db, "devices", query("devices"), folder)}
        find_peer_targets(db, run, manifest)
        with_every_leaf = look_back(db, snapshot, scratch)
        changes = partial(query, "changes", dates_with_every_leaf=list_literal(with_every_leaf))
        shares = [changes(is_in_share=share) for share in _shares(db, manifest)]
        db.execute(f"CREATE VIEW changes AS {_numbered(db, shares, scratch)}")
        for table, kind in _PLACING.items():
            db.execute(f"CREATE {kind} {table} AS {query(f'placing/{table}')}")
        for table in ("drift", "episodes", "problems", "former"):
            files[table] = _write(db, table, query(table), folder)
        find_followers(db, snapshot, run, scratch)
        files["followers"] = _write(db, "followers", query("followers"), folder)
        notes = notes.then(run, manifest)
        return files | {"notes": _write(db, "notes", notes.query(), folder)}


def step_query(run_date: date, manifest: Manifest, table: str, **more: str) -> str:
    """Returns the SQL of one of the step's tables, with the facts of a date filled in."""
    return Template(sql_file(f"history/{table}")).safe_substitute(
        run_date=f"DATE '{run_date}'",
        rules_hash=literal(manifest.rules_hash),
        only_deviations=manifest.only_deviations,
        has_peers=manifest.peers is not None,
        has_inventory=manifest.inventory is not None,
        **more,
    )


def pruned_state(
    state: State, run: Run, manifest: Manifest, snapshot: Snapshot, folder: Location
) -> State:
    """Keeps of a state only what the next run carries forward."""
    with _carrying(state, run, manifest, snapshot, _MOST_MEMORY) as (db, notes):
        queries = {table: f"FROM earlier_{table}" for table in COLUMNS} | {
            "episodes": no_rows(COLUMNS["episodes"]),
            "notes": notes.query(),
        }
        return {table: _write(db, table, query, folder) for table, query in queries.items()}


@contextmanager
def _carrying(
    state: State | None, run: Run, manifest: Manifest, snapshot: Snapshot, memory: str
) -> Iterator[tuple[Database, Notes]]:
    """Opens a database with a run's `documents`, and as `earlier_TABLE` what it takes over."""
    db = open_database(ReportFiles(snapshot.report), memory)
    with db, explaining_failures(db, snapshot):
        # DuckDB cannot tell the sizes, so each join is written with its smaller side on the right.
        db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        db.execute("SET preserve_insertion_order = false")
        fit_threads(db, snapshot.report, manifest.counts)
        db.execute(f"CREATE VIEW documents AS {run_rows(run, DOCUMENTS)}")
        notes = Notes.read(db, state["notes"]) if state else Notes(run.run_date, "")
        for table in ("devices", "drift", "episodes", "problems", "former", "followers"):
            files = [state[table]] if state and table in state else []
            rows = scan(files, CARRIED if table == "drift" else COLUMNS[table])
            is_open = "deviates OR waiver IS NOT NULL" if table == "drift" else "true"
            db.execute(f"CREATE VIEW earlier_{table} AS FROM ({rows}) WHERE {is_open}")
        yield db, notes


def _shares(db: Database, tonight: Manifest) -> list[str]:
    """Returns conditions that split the paths, so that each share's drift joins in memory."""
    ((carried,),) = db.sql("SELECT count(*) FROM earlier_drift").fetchall()
    count = min((carried + tonight.counts.deviations) // ROWS_A_SHARE + 1, _MOST_SHARES)
    return [f"hash(path) % {count} = {n}" for n in range(count)] if count > 1 else ["true"]


def _numbered(db: Database, shares: list[str], scratch: Location) -> str:
    """Returns a query with the rows of all the shares, each with its own `number`."""
    files = [_write(db, f"share{n}", query, scratch) for n, query in enumerate(shares)]
    source = f"read_parquet({list_literal(map(address, files))}, {NO_HIVE})"
    return f"SELECT *, (file_index::BIGINT << 40) + file_row_number AS number FROM {source}"


def _write(db: Database, table: str, query: str, folder: Location) -> Location:
    """The table is then a view too, for those that build on it."""
    file = folder / f"{table}.parquet"
    db.execute(f"COPY ({query}\n) TO {literal(file.path)} ({_PARQUET})")
    db.execute(f"CREATE VIEW {table} AS FROM read_parquet({literal(address(file))}, {NO_HIVE})")
    return file
