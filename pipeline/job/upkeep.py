"""Keeps a report up: stores its history, also for a stock DuckDB, and removes old dates."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from typing import NamedTuple

from pipeline.base.errors import TwindiffError
from pipeline.base.report_format import HISTORY, DamagedDateError, published_dates, today
from pipeline.base.storage import Location, redact, remove, s3_errors
from pipeline.history import states
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.states import History, Progress
from pipeline.publish.stores import store_at
from pipeline.report.views import stock_sql


class Pruned(NamedTuple):
    dates: list[date]
    dead_runs: int


def refresh(
    report: Location, *, check_files: bool = True, progress: Progress | None = None
) -> History:
    """Stores the history that the report lacks. Unless `check_files`, it goes by their names."""
    with _scratch_in(report) as scratch:
        return states.refresh(report, scratch, check_files, progress)


def prune(report: Location, keep_days: int, warn: Callable[[str], None]) -> Pruned:
    """Keeps today and the `keep_days` days before it, and always the newest date.

    If that is damaged, the newest whole one stays too.
    """
    store, dates = store_at(report), published_dates(report)
    dead_runs = store.sweep()
    old = {day for day in dates[:-1] if (today() - day).days > keep_days}
    if old:
        old.discard(_newest_whole_date(report))
        _carry_forward(report, old, first_kept=min(set(dates) - old))
    for run_date in sorted(old):
        store.withdraw(run_date)
    if dates:
        try:
            refresh(report)
        except DamagedDateError as error:
            warn(f"the history is not stored in full, as {error}")
    store.sweep()
    return Pruned(sorted(old), dead_runs)


def views_for_a_stock_duckdb(report: Location, warn: Callable[[str], None]) -> str:
    """Stores the history first: in the report or, if that cannot be written, in the cache."""
    Snapshot.of(report)
    cache = None
    try:
        try:
            with s3_errors():
                refresh(report)
        except DamagedDateError:
            raise
        except (OSError, TwindiffError) as refusal:
            cache = _cache_for(report)
            if _fill(cache, report):
                warn(
                    redact(f"{report} cannot be written ({refusal}), so these views show")
                    + f" today's history from {cache}; print them again for later dates"
                )
    except DamagedDateError as error:
        warn(f"the views of the history will fail, as {error}")
    return stock_sql(History(Snapshot.of(report), folder=cache))


@contextmanager
def _scratch_in(report: Location) -> Iterator[Location]:
    """A draft's scratch space is on the report's disk, and is swept if its process is killed."""
    with store_at(report).draft(today(), shared=False) as draft:
        yield draft.scratch


def _carry_forward(report: Location, old: set[date], first_kept: date) -> None:
    """A damaged date that the history has not yet taken in is removed first, and so left out."""

    def carry(snapshot: Snapshot) -> None:
        History(snapshot, folder=report / HISTORY, scratch=scratch).carry_into(first_kept)

    with _scratch_in(report) as scratch:
        while True:
            try:
                return read_report(report, carry)
            except DamagedDateError as error:
                if error.run_date not in old.intersection(published_dates(report)):
                    raise
                store_at(report).withdraw(error.run_date)


def _newest_whole_date(report: Location) -> date | None:
    for run in reversed(Snapshot.of(report).runs):
        with suppress(DamagedDateError):
            run.require_whole()
            return run.run_date
    return None


def _cache_for(report: Location) -> Location:
    name = hashlib.sha256(os.fsencode(report.real_path())).hexdigest()[:16]
    cache = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twindiff" / name
    os.makedirs(cache.path, mode=0o700, exist_ok=True)
    return cache


def _fill(cache: Location, report: Location) -> bool:
    """Leaves in the cache just the states that the report lacks. Returns whether there are any."""
    history = History(Snapshot.of(report), folder=cache, scratch=cache)
    history.complete(check_files=True)
    files = {cache / name for name in cache.names() if name.endswith(".parquet")}
    remove(files - history.in_use())
    return bool(files & history.in_use())
