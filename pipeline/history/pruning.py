"""What later dates need of the pruned ones. It cannot be worked out again."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date

import polars as pl

from pipeline.history.devices import IS_COMPARED
from pipeline.history.frames import conformed, no_rows, scan, state_frames, write
from pipeline.history.leaves import IS_OPEN_OR_WAIVED
from pipeline.history.state_folders import State, StateWriter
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
        causes_in((pair for both in files for pair in zip(*both, strict=True)), last.run_date),
    )


def causes_in(files: Iterable[tuple[Location, Location]], pruned: date) -> Iterator[pl.DataFrame]:
    """Takes files of devices, each with the file of their drift."""
    yield no_rows(CAUSES)
    for devices, drift in files:
        is_after_pruned = IS_COMPARED & (pl.col("seen_before") <= pruned)
        ids = scan(devices).filter(is_after_pruned).select("doc_id").collect()
        if len(ids):
            rows = scan(drift).filter(change="new")
            rows = rows.join(ids.lazy(), "doc_id", "semi", maintain_order="left")
            yield conformed(rows.select(no_rows(CAUSES).columns).collect(), CAUSES)
