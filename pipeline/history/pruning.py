"""What later dates need of the pruned ones. It cannot be worked out again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date

import polars as pl

from pipeline.history.devices import IS_COMPARED
from pipeline.history.frames import conformed, no_rows, scan, state_frames, write
from pipeline.history.leaves import IS_OPEN_OR_WAIVED
from pipeline.history.snapshot import Snapshot
from pipeline.history.state_folders import Name, State, StateWriter, checksum
from pipeline.history.tables import (
    CAUSES,
    DEVICES,
    DRIFT,
    EPISODES,
    FOLLOWERS,
    FORMER,
    LIFECYCLES,
    OPEN_ROWS,
    PROBLEMS,
    TOTALS,
)
from pipeline.report.format import HISTORY
from pipeline.support.storage import Location


def write_pruned(last: State, kept: Sequence[State], out: StateWriter) -> None:
    """Takes the states of the last date that goes, and of the dates that stay.

    Those have read two things from the leaves of the dates that go: the causes of new deviations,
    and who followed a rollout at once. Both are kept, so that they give the same when run again.
    """
    for table in (DEVICES, FORMER, FOLLOWERS, TOTALS):
        out.copy(table, last)
    for first in kept[:1]:
        out.copy(FOLLOWERS, first)
    write(out, DRIFT, state_frames(last, OPEN_ROWS, IS_OPEN_OR_WAIVED))
    write(out, PROBLEMS, state_frames(last, LIFECYCLES))
    write(out, EPISODES, [no_rows(EPISODES)])
    files = ((state.files_of(DEVICES), state.files_of(DRIFT)) for state in kept)
    write(
        out,
        CAUSES,
        _causes((pair for both in files for pair in zip(*both, strict=True)), last.run_date),
    )


def _causes(files: Iterable[tuple[Location, Location]], pruned: date) -> Iterator[pl.DataFrame]:
    """Takes files of devices, each with the file of their drift."""
    yield no_rows(CAUSES)
    for devices, drift in files:
        is_after_pruned = IS_COMPARED & (pl.col("seen_before") <= pruned)
        ids = scan(devices).filter(is_after_pruned).select("doc_id").collect()
        if len(ids):
            rows = scan(drift).filter(change="new")
            rows = rows.join(ids.lazy(), "doc_id", "semi", maintain_order="left")
            yield conformed(rows.select(no_rows(CAUSES).columns).collect(), CAUSES)


def migrate(snapshot: Snapshot, name: Name, out: StateWriter) -> None:
    """Writes what a release before 0.11 kept. Raises `FileNotFoundError` if it is not intact."""
    pruned, *steps = _earlier_states(snapshot, name)
    if "notes" not in pruned:
        raise FileNotFoundError
    notes = scan(pruned["notes"]).collect()
    has_problems = "version" in notes and notes["version"].item() >= 3
    tables = [DEVICES, DRIFT, *((PROBLEMS, FORMER, FOLLOWERS) if has_problems else ())]
    if any(table.name not in pruned for table in tables):
        raise FileNotFoundError

    write(out, TOTALS, [notes.rename({"start": "history_start"})])
    for table in (DEVICES, DRIFT, PROBLEMS, FORMER, FOLLOWERS, EPISODES):
        frames = scan(pruned[table.name]).collect_batches() if table in tables else ()
        rows = (conformed(batch, table) for batch in (no_rows(table), *frames))
        write(
            out,
            table,
            (_filled(batch, name.run_date) for batch in rows) if table is DEVICES else rows,
        )
    for first in (step for step in steps[:1] if "followers" in step):
        write(out, FOLLOWERS, [scan(first["followers"]).collect()])
    files = [
        (step["devices"], step["drift"]) for step in steps if {"devices", "drift"} <= step.keys()
    ]
    write(out, CAUSES, _causes(files, name.run_date))


def _filled(devices: pl.DataFrame, pruned: date) -> pl.DataFrame:
    """Works out the columns that an earlier release did not keep."""
    reported = pl.coalesce("last_reported", "last_seen")
    is_unnamed = pl.col("presence").is_in(["absent", "gone"])
    return devices.with_columns(
        last_reported=reported,
        last_named=pl.when(is_unnamed).then(reported).fill_null(pruned),
        known_labels=pl.coalesce("known_labels", "labels"),
    )


def _earlier_states(snapshot: Snapshot, name: Name) -> list[dict[str, Location]]:
    """Returns the intact file of each table: for the pruned state, and then for each later step.

    A pruned state was stored again whenever it was masked, with the time in place of a parent.
    """
    states = defaultdict[tuple[str, ...], dict[str, Location]](dict)
    for match in snapshot.earlier_files:
        kind, day, parent, key, table, wanted = match.groups()
        is_its_own = f"{kind}.{day}.{key}" == str(name)
        if is_its_own or (kind == "step" and day > name.run_date.isoformat()):
            file = snapshot.report / HISTORY / match[0]
            if checksum(file.read()) == wanted:
                states[kind, day, parent][table] = file
    own = [states[key] for key in sorted(states) if key[0] == "pruned" and "notes" in states[key]]
    return [own[-1] if own else {}, *(states[key] for key in sorted(states) if key[0] == "step")]
