"""Carries over the two things in an earlier release's history that cannot be worked out again.

One is what `prune` kept. The other is the ids of problems, as tickets go by them. That release may
have grouped by other rules. So where a state replaces one of that release, each open deviation gets
the problem that it had there. The new state says that it `inherits`, and hands the ids on in turn
if it is ever worked out again.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date

import polars as pl

from pipeline.history import tables
from pipeline.history.frames import cast_to_table, empty_frame, scan, write_table
from pipeline.history.kinds import DEVIATION_COLUMNS
from pipeline.history.leaves import FIRST_SEGMENT, IS_NUMBERED, KEY
from pipeline.history.problems import IS_OPEN
from pipeline.history.pruning import read_causes
from pipeline.history.snapshot import Snapshot
from pipeline.history.state_folders import StateName, StateWriter, checksum
from pipeline.report.format import HISTORY
from pipeline.support.storage import Location

_COLUMNS = ["doc_id", "path", "problem_id"]
_FIRST_VERSION_WITH_PROBLEMS = 3
_PROBLEM_TABLES = (tables.PROBLEMS, tables.FORMER, tables.FOLLOWERS)


def migrate_pruned(snapshot: Snapshot, name: StateName, out: StateWriter) -> None:
    """Writes what a release before 0.11 kept. Raises `FileNotFoundError` if it is not intact."""
    pruned, *steps = _old_states(snapshot, name)
    if "notes" not in pruned:
        raise FileNotFoundError
    notes = scan(pruned["notes"]).collect()
    stored = [tables.DEVICES, tables.DRIFT]
    if "version" in notes and notes["version"].item() >= _FIRST_VERSION_WITH_PROBLEMS:
        stored += _PROBLEM_TABLES
    if any(table.name not in pruned for table in stored):
        raise FileNotFoundError

    write_table(out, tables.TOTALS, [notes.rename({"start": "history_start"})])
    for table in (tables.DEVICES, tables.DRIFT, *_PROBLEM_TABLES, tables.EPISODES):
        frames = scan(pruned[table.name]).collect_batches() if table in stored else ()
        rows = (cast_to_table(batch, table) for batch in (empty_frame(table), *frames))
        if table is tables.DEVICES:
            rows = (_fill_devices(batch, name.run_date) for batch in rows)
        write_table(out, table, rows)
    for first in (step for step in steps[:1] if "followers" in step):
        write_table(out, tables.FOLLOWERS, [scan(first["followers"]).collect()])
    files = [
        (step["devices"], step["drift"]) for step in steps if {"devices", "drift"} <= step.keys()
    ]
    write_table(out, tables.CAUSES, read_causes(files, name.run_date))


def _fill_devices(devices: pl.DataFrame, pruned: date) -> pl.DataFrame:
    """Works out the columns that an earlier release did not keep."""
    reported = pl.coalesce("last_reported", "last_seen")
    is_unnamed = pl.col("presence").is_in(["absent", "gone"])
    return devices.with_columns(
        last_reported=reported,
        last_named=pl.when(is_unnamed).then(reported).fill_null(pruned),
        known_labels=pl.coalesce("known_labels", "labels"),
    )


def _old_states(snapshot: Snapshot, name: StateName) -> list[dict[str, Location]]:
    """Returns the intact file of each table: for the pruned state, and then for each later step.

    A pruned state was stored again whenever it was masked, with the time in place of a parent.
    """
    states = defaultdict[tuple[str, ...], dict[str, Location]](dict)
    for old in snapshot.old_files:
        if old.state == name or (old.state.kind == "step" and old.state.run_date > name.run_date):
            file = snapshot.report / HISTORY / old.name
            if checksum(file.read()) == old.checksum:
                states[old.state.kind, str(old.state.run_date), old.parent][old.table] = file
    own = [states[key] for key in sorted(states) if key[0] == "pruned" and "notes" in states[key]]
    return [own[-1] if own else {}, *(states[key] for key in sorted(states) if key[0] == "step")]


def read_problem_ids(drift_files: Iterable[tuple[Location, str]]) -> Iterator[pl.DataFrame]:
    """Takes files with their checksums. Yields the problem of each deviation in the intact ones."""
    none = empty_frame(tables.EPISODES)[_COLUMNS]
    yield none
    for file, wanted in drift_files:
        if checksum(content := file.read()) == wanted:
            rows = pl.scan_parquet(io.BytesIO(content))
            if "problem_id" in rows.collect_schema():
                rows = rows.filter("deviates").select(_COLUMNS).drop_nulls()
                yield from rows.cast(none.schema).collect_batches()


def with_inherited_ids(
    assigned: pl.DataFrame, changes: pl.DataFrame, inherited: pl.DataFrame
) -> pl.DataFrame:
    """Gives each open deviation of a partition its inherited id, even if it is not `assigned`."""
    rows = changes.with_row_index("row").filter(IS_OPEN)
    inherited = inherited.rename({"problem_id": "inherited"})
    # An element that has become secret since has a number in place of its name.
    loose_key = [pl.col("device"), FIRST_SEGMENT]
    renamed = inherited.join(rows, KEY, "anti").sort("path")
    renamed = renamed.group_by(loose_key).agg(pl.col("inherited").first())
    masked = rows.filter(IS_NUMBERED).join(inherited, KEY, "anti")
    masked = masked.join(renamed, left_on=loose_key, right_on=KEY)
    given = pl.concat([rows.join(inherited, KEY), masked], how="diagonal")

    assigned = assigned.join(given["row", "inherited"], "row", "left")
    moved = given.join(assigned, "row", "anti")[*DEVIATION_COLUMNS, "problem_id", "inherited"]
    is_elsewhere = pl.col("problem_id").ne_missing(pl.coalesce("inherited", "problem_id"))
    return (
        pl.concat([assigned, moved.filter(is_elsewhere)], how="diagonal")
        .with_columns(
            problem_id=pl.coalesce("inherited", "problem_id"),
            is_gain=is_elsewhere | pl.col("is_gain"),
        )
        .drop("inherited")
    )
