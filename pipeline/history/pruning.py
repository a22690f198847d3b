"""Stores what later dates need of the pruned dates, as that cannot be worked out again."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date

import polars as pl

from pipeline.history import tables
from pipeline.history.devices import IS_COMPARED
from pipeline.history.frames import cast_to_table, empty_frame, read_state_table, scan, write_table
from pipeline.history.leaves import IS_OPEN_OR_WAIVED
from pipeline.history.state_folders import State, StateWriter
from pipeline.support.storage import Location


def write_pruned(last: State, kept: Sequence[State], out: StateWriter) -> None:
    """Writes the `pruned` state, from the `last` state that goes and the states that are `kept`.

    The kept dates have read two things from the leaves that go: the causes of new deviations, and
    who followed a rollout at once. Both are stored, so that a rerun gives the same result.
    """
    for table in (tables.DEVICES, tables.FORMER, tables.FOLLOWERS, tables.TOTALS):
        out.copy(table, last)
    for first in kept[:1]:
        out.copy(tables.FOLLOWERS, first)
    write_table(out, tables.DRIFT, read_state_table(last, tables.CARRIED_DRIFT, IS_OPEN_OR_WAIVED))
    write_table(out, tables.PROBLEMS, read_state_table(last, tables.LIFECYCLES))
    write_table(out, tables.EPISODES, [empty_frame(tables.EPISODES)])
    files = ((state.files_of(tables.DEVICES), state.files_of(tables.DRIFT)) for state in kept)
    pairs = (pair for both in files for pair in zip(*both, strict=True))
    write_table(out, tables.CAUSES, read_causes(pairs, last.run_date))


def read_causes(files: Iterable[tuple[Location, Location]], pruned: date) -> Iterator[pl.DataFrame]:
    """Yields the causes that came from pruned dates. Takes pairs of a devices and a drift file."""
    yield empty_frame(tables.CAUSES)
    for devices, drift in files:
        is_after_pruned = IS_COMPARED & (pl.col("seen_before") <= pruned)
        ids = scan(devices).filter(is_after_pruned).select("doc_id").collect()
        if len(ids):
            rows = scan(drift).filter(change="new")
            rows = rows.join(ids.lazy(), "doc_id", "semi", maintain_order="left")
            yield cast_to_table(
                rows.select(empty_frame(tables.CAUSES).columns).collect(), tables.CAUSES
            )
