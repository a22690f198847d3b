"""One step of the history: the state so far and one date give the next state."""

from collections.abc import Iterator
from contextlib import contextmanager
from string import Template

import msgspec

from pipeline.base.report_format import Manifest, Secrets
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS, REJECTS
from pipeline.history.database import (
    NO_HIVE,
    Columns,
    Database,
    ReportFiles,
    address,
    explaining_failures,
    list_literal,
    literal,
    no_rows,
    open_database,
    run_rows,
    scan,
    sql_file,
)
from pipeline.history.leaves import look_back, sifted
from pipeline.history.masking import Exposure, masked
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.tables import CARRIED, COLUMNS, Notes, State

ROWS_A_SHARE = 2_500_000
_MOST_SHARES = 32
"""Each share scans the leaves again, so past this it is cheaper to spill."""
_MEMORY = "768MiB"
"""Beyond this a step spills. It leaves room for the run or the reader in whose process it is."""


def next_state(state: State | None, run: Run, snapshot: Snapshot, folder: Location) -> State:
    """Writes into a local `folder`. The first date of a history has no state before it.

    `snapshot` has the dates of this history that are still there.
    """
    manifest = run.require_whole()
    with _carrying(state, run, manifest, snapshot) as (db, notes):
        db.execute(f"CREATE VIEW rejects AS {run_rows(run, REJECTS)}")
        db.execute(f"CREATE VIEW leaves AS {sifted(db, run, 'earlier_drift', manifest.counts)}")
        db.execute(sql_file("history/macros"))
        terms = {
            "run_date": f"DATE '{run.run_date}'",
            "rules_hash": literal(manifest.rules_hash),
            "only_deviations": str(manifest.only_deviations),
        }

        def query(table: str, **more: str) -> str:
            return Template(sql_file(f"history/{table}")).safe_substitute(terms, **more)

        files = {"devices": _write(db, "devices", query("devices"), folder)}
        with_every_leaf = look_back(db, manifest, snapshot, notes.exposure)
        terms["dates_with_every_leaf"] = list_literal(with_every_leaf)
        shares = [query("drift", is_in_share=share) for share in _shares(db, manifest)]
        if len(shares) > 1:
            parts = [_write(db, f"share{n}", share, folder) for n, share in enumerate(shares)]
            shares = [scan(parts, COLUMNS["drift"])]
        files["drift"] = _write(db, "drift", shares[0], folder)
        files["episodes"] = _write(db, "episodes", query("episodes"), folder)
        exposure = notes.exposure.then(db, run, manifest)
        notes = Notes(notes.start, manifest.rules_hash, exposure, run.digest)
        return files | {"notes": _write(db, "notes", notes.query(), folder)}


def pruned_state(
    state: State, run: Run, manifest: Manifest, snapshot: Snapshot, folder: Location
) -> State:
    """Keeps of a state only what the next run carries forward, less that run's secrets."""
    with _carrying(state, run, manifest, snapshot) as (db, notes):
        exposure = msgspec.structs.replace(notes.exposure, hidden=manifest.secrets)
        queries = {
            "devices": "FROM earlier_devices",
            "drift": "FROM earlier_drift",
            "episodes": no_rows(COLUMNS["episodes"]),
            "notes": notes._replace(exposure=exposure, masked_for=run.digest).query(),
        }
        return {table: _write(db, table, query, folder) for table, query in queries.items()}


@contextmanager
def _carrying(
    state: State | None, run: Run, manifest: Manifest, snapshot: Snapshot
) -> Iterator[tuple[Database, Notes]]:
    """Opens a database with a run's `documents`, and as `earlier_TABLE` what it takes over."""
    db = open_database(ReportFiles(snapshot.report), _MEMORY)
    with db, explaining_failures(db, snapshot):
        # DuckDB cannot tell the sizes, so each join is written with its smaller side on the right.
        db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        db.execute("SET preserve_insertion_order = false")
        db.execute(f"CREATE VIEW documents AS {run_rows(run, DOCUMENTS)}")
        notes = Notes.read(db, state["notes"]) if state else Notes(run.run_date, "", Exposure(), "")

        def earlier(table: str, columns: Columns, condition: str = "true") -> str:
            rows = f"FROM ({scan([state[table]] if state else [], columns)}) WHERE {condition}"
            return masked(db, rows, notes.exposure, manifest.secrets)

        db.execute(f"CREATE VIEW earlier_devices AS {earlier('devices', COLUMNS['devices'])}")
        carried = {
            "drift": earlier("drift", CARRIED, "deviates OR waiver IS NOT NULL"),
            "episodes": earlier("episodes", COLUMNS["episodes"]),
        }
        if _find_relabelled(db, manifest.secrets):
            exposure = notes.exposure.in_clear()
            for table, rows in carried.items():
                theirs = f"FROM ({rows}) SEMI JOIN relabelled USING (doc_id)"
                carried[table] = f"""FROM ({rows}) ANTI JOIN relabelled USING (doc_id)
                    UNION ALL {masked(db, theirs, exposure, manifest.secrets, paths=rows)}"""
        for table, rows in carried.items():
            db.execute(f"CREATE VIEW earlier_{table} AS {rows}")
        yield db, notes


def _find_relabelled(db: Database, secrets: Secrets) -> bool:
    """Under unchanged rules, new labels may bring a device under an override with secrets.

    Fills `relabelled` with such devices, and returns whether there are any.
    """
    if not (whens := [when for whens in secrets.fields.values() for when in whens if when]):
        return False
    query = f"CREATE TABLE relabelled AS {sql_file('history/relabelled')}"
    db.execute(query, {"whens": msgspec.json.encode(whens).decode()})
    return len(db.table("relabelled")) > 0


def _shares(db: Database, tonight: Manifest) -> list[str]:
    """Returns conditions that split the paths, so that each share's drift joins in memory."""
    ((carried,),) = db.sql("SELECT count(*) FROM earlier_drift").fetchall()
    count = min((carried + tonight.counts.deviations) // ROWS_A_SHARE + 1, _MOST_SHARES)
    return [f"hash(path) % {count} = {n}" for n in range(count)] if count > 1 else ["true"]


def _write(db: Database, table: str, query: str, folder: Location) -> Location:
    """The table is then a view too, for those that build on it."""
    file = folder / f"{table}.parquet"
    db.execute(f"COPY ({query}\n) TO {literal(file.path)} (COMPRESSION zstd, COMPRESSION_LEVEL 1)")
    db.execute(f"CREATE VIEW {table} AS FROM read_parquet({literal(address(file))}, {NO_HIVE})")
    return file
