"""One step of the history: the state so far and one date give the next state.

A state is a Parquet file for each table below. `sql/history/` says what their rows are.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from string import Template
from typing import NamedTuple

import msgspec

from pipeline.base.report_format import Counts, DamagedDateError, Manifest, Secrets
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS, LEAVES, REJECTS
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
from pipeline.history.masking import Exposure, masked
from pipeline.history.snapshot import Run, Snapshot

State = Mapping[str, Location]

VERSION = 2
"""Raise it when a step gives other results than before. Stored steps are then taken again."""

MOST_SIFTED = 1_200_000
"""So many leaves take about 250 MB."""
ROWS_A_SHARE = 2_500_000
_MOST_SHARES = 32
"""Each share scans the leaves again, so past this it is cheaper to spill."""
_MEMORY = "768MiB"
"""Beyond this a step spills. It leaves room for the run or the reader in whose process it is."""
_EPISODE = {"since": "DATE", "runs": "BIGINT", "may_be_older": "BOOLEAN"}
_LABELS = "MAP(VARCHAR, VARCHAR)"
_CARRIED = LEAVES.sql_types | _EPISODE
_VALUES = "doc_id, path, status, target_type, target_value, observed_type, observed_value"

COLUMNS = {
    "devices": {
        **dict.fromkeys(("doc_id", "presence", "rules_hash"), "VARCHAR"),
        **dict.fromkeys(("seen", "conforms", "has_same_rules", "own_rules"), "BOOLEAN"),
        **dict.fromkeys(("labels", "silent_labels", "seen_labels", "known_labels"), _LABELS),
        **dict.fromkeys(("seen_before", "last_seen", "last_reported"), "DATE"),
        "deviations": "BIGINT",
    },
    "drift": {
        **_CARRIED,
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


def next_state(state: State | None, run: Run, snapshot: Snapshot, folder: Location) -> State:
    """Writes into a local `folder`. The first date of a history has no state before it.

    `snapshot` has the dates of this history that are still there.
    """
    manifest = run.require_whole()
    with _carrying(state, run, manifest, snapshot) as (db, notes):
        db.execute(f"CREATE VIEW rejects AS {run_rows(run, REJECTS)}")
        db.execute(f"CREATE VIEW leaves AS {_sifted(db, run, 'earlier_drift', manifest.counts)}")
        db.execute(sql_file("history/macros"))
        terms = {
            "run_date": f"DATE '{run.run_date}'",
            "rules_hash": literal(manifest.rules_hash),
            "only_deviations": str(manifest.only_deviations),
        }

        def query(table: str, **more: str) -> str:
            return Template(sql_file(f"history/{table}")).safe_substitute(terms, **more)

        files = {"devices": _write(db, "devices", query("devices"), folder)}
        with_every_leaf = _look_back(db, manifest, snapshot, notes.exposure)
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
            "drift": earlier("drift", _CARRIED, "deviates OR waiver IS NOT NULL"),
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


def _look_back(db: Database, tonight: Manifest, snapshot: Snapshot, so_far: Exposure) -> list[str]:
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
                rows = f"""SELECT {_VALUES} FROM ({_sifted(db, run, new)})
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


def _shares(db: Database, tonight: Manifest) -> list[str]:
    """Returns conditions that split the paths, so that each share's drift joins in memory."""
    ((carried,),) = db.sql("SELECT count(*) FROM earlier_drift").fetchall()
    count = min((carried + tonight.counts.deviations) // ROWS_A_SHARE + 1, _MOST_SHARES)
    return [f"hash(path) % {count} = {n}" for n in range(count)] if count > 1 else ["true"]


def _sifted(db: Database, run: Run, places: str, drift: Counts | None = None) -> str:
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


def _write(db: Database, table: str, query: str, folder: Location) -> Location:
    """The table is then a view too, for those that build on it."""
    file = folder / f"{table}.parquet"
    db.execute(f"COPY ({query}\n) TO {literal(file.path)} (COMPRESSION zstd, COMPRESSION_LEVEL 1)")
    db.execute(f"CREATE VIEW {table} AS FROM read_parquet({literal(address(file))}, {NO_HIVE})")
    return file
