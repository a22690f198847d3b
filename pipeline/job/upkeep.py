"""Keeps a report up: stores its history, also for a stock DuckDB, and removes old dates.

Writes the dates again that hold what has become secret since they ran.
"""

import errno
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import msgspec

from pipeline.history.snapshot import Run, Snapshot, read_report
from pipeline.history.states import History, Progress, sweep
from pipeline.report.format import (
    HISTORY,
    MANIFEST,
    DamagedDateError,
    published_dates,
    read_manifest,
    today,
)
from pipeline.report.stores import store_at
from pipeline.report.stores.store import Store
from pipeline.support.errors import TransientError, TwindiffError
from pipeline.support.formatting import counted
from pipeline.support.storage import Location, redact, s3_errors


class Pruned(NamedTuple):
    dates: list[date]
    dead_runs: int


def refresh(store: Store, *, check_files: bool = True, progress: Progress | None = None) -> History:
    """Stores the history that a report lacks. Unless `check_files`, it goes by their names."""

    def complete(history: History) -> None:
        history.note_secrets()
        history.complete(check_files=check_files)

    try:
        return writing_history(store, complete, progress)
    finally:
        with store.tidying("they are never read, but take up space and may hold secrets"):
            sweep(store.report)


def refresh_report(report: Location, progress: Progress, warn: Callable[[str], None]) -> list[date]:
    """Returns the dates whose history it stored."""
    # This refuses a folder that is no report, before anything is made in it.
    store = store_at(Snapshot.of(report).report)
    dates = refresh(store, progress=progress).worked_out
    for warning in store.warnings:
        warn(warning)
    return dates


def prune(report: Location, keep_days: int, warn: Callable[[str], None]) -> Pruned:
    """Keeps today and the `keep_days` days before it, and always the newest date.

    If that is damaged, the newest whole one stays too.
    """
    store, dates = store_at(report), published_dates(report)
    dead_runs = store.sweep()
    old = {day for day in dates[:-1] if (today() - day).days > keep_days}
    if old:
        old.discard(_newest_whole_date(report))
        with _needing_room(report, max(old, default=date.min)):
            _carry_forward(store, old, first_kept=min(set(dates) - old))
    for run_date in sorted(old):
        store.withdraw(run_date)
    if dates:
        try:
            refresh(store)
        except DamagedDateError as error:
            warn(f"the history is not whole, as {error}")
    store.sweep()
    for warning in store.warnings:
        warn(warning)
    return Pruned(sorted(old), dead_runs)


def views_for_a_stock_duckdb(report: Location, warn: Callable[[str], None]) -> str:
    """Stores the history first: in the report or, if that cannot be written, in the cache."""
    # A run comes through this module, and most do without DuckDB.
    from pipeline.query.views import stock_sql

    store, cache = store_at(Snapshot.of(report).report), None
    try:
        try:
            with s3_errors():
                refresh(store)
        except DamagedDateError:
            raise
        except (OSError, TwindiffError) as refusal:
            cache = _cache_for(report)
            if _fill(cache, report):
                warn(
                    redact(f"{report} cannot be written ({refusal}), so these views show")
                    + f" today's history from {cache}; print them again for later dates"
                )
        for run in Snapshot.of(report).runs:
            run.require_whole()
    except DamagedDateError as error:
        warn(f"a stock DuckDB may fail to load these views, or miss rows, as {error}")
    snapshot = Snapshot.of(report)
    for warning in need_to_scrub(snapshot):
        warn(warning)
    return stock_sql(History(snapshot, folder=cache))


def need_to_scrub(snapshot: Snapshot) -> list[str]:
    """Returns a warning if there is."""
    if not (dates := [run.run_date for run in snapshot.runs if run.is_exposed]):
        return []
    return [
        f"the files of {counted(len(dates), 'date')}, up to {dates[-1]}, hold values that are"
        " secret now. twindiff shows them masked, but other tools do not until you run"
        f" twindiff scrub {shlex.quote(str(snapshot.report))}"
    ]


def writing_history(
    store: Store, write: Callable[[History], None], progress: Progress | None = None
) -> History:
    def write_to(snapshot: Snapshot) -> History:
        folder = store.report / HISTORY
        history = History(snapshot, folder=folder, scratch=draft.scratch, progress=progress)
        write(history)
        return history

    # A draft's scratch space is on the report's disk, and is swept if its process is killed.
    with store.draft(today(), shared=False) as draft:
        return read_report(store.report, write_to)


def _carry_forward(store: Store, old: set[date], first_kept: date) -> None:
    """A damaged date that the history has not yet taken in is removed first, and so left out."""
    while True:
        try:
            writing_history(store, lambda history: history.carry_into(first_kept))
            return
        except DamagedDateError as error:
            if error.run_date not in old.intersection(published_dates(store.report)):
                raise
            store.withdraw(error.run_date)


@contextmanager
def _needing_room(report: Location, last_pruned: date) -> Iterator[None]:
    """What is kept is at most the state of the last date that goes, and a part of the next."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        history = History(Snapshot.of(report))
        days = [last_pruned, min(day for day in history.runs if day > last_pruned)]
        megabytes = sum(map(history.size_of, days)) // 10**6 + 1
        raise TransientError(
            f"there is no room left in {report} ({error.strerror}). Before prune removes a date, it"
            f" saves what later dates need of it, which takes up to {megabytes:,} MB here. Free"
            " that much, and run it again"
        ) from None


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
    for folder in history.unused():
        if folder.parent() == cache:
            folder.remove_folder()
    return not history.is_stored()


def scrub(report: Location, tell: Callable[[date, list[str]], None], *, dry_run: bool) -> None:
    """Tells each date, once it is done, with the tables that held secrets.

    A damaged date cannot be vouched for. It is raised, but only after all the others.
    """
    snapshot, store = Snapshot.of(report), store_at(report)
    damage = []
    # Each is a new `Run`, whose copies go when it does. Scratch space then holds one date.
    for run in map(replace, snapshot.runs):
        try:
            if changed := _holding_secrets(run):
                if not dry_run:
                    _publish_masked(run, store)
                tell(run.run_date, changed)
        except DamagedDateError as error:
            if run.manifest and read_manifest(report, run.run_date) != run.manifest:
                raise TransientError(f"{report} changed while it was read; try again") from None
            damage.append(error)
    if not dry_run:
        # Killed runs have left their input, and a killed scrub the files that it had replaced.
        store.sweep()
        refresh(store)
    if damage:
        raise damage[0]


def _holding_secrets(run: Run) -> list[str]:
    if run.manifest is None:
        raise run.damage(MANIFEST)
    if not run.may_be_exposed:
        return []
    tables = [table for table in run.tables if any(map(run.masked.copy_of, run.files_of(table)))]
    return tables + ["manifest"] * (run.masked.manifest().rules != run.manifest.rules)


def _publish_masked(run: Run, store: Store) -> None:
    """It is published as a rerun is, with new names for its files."""
    manifest, names = run.masked.manifest(), []
    with store.draft(run.run_date, shared=False) as draft:
        for number, name in enumerate(run.files):
            names.append(draft.file_named(name.partition("/")[0], number))
            run.file(name).copy_to(draft.folder / names[-1])
        masked = msgspec.structs.replace(manifest, run_id=draft.run_id, files=names)
        store.publish(draft, masked, instead_of=manifest.run_id)
