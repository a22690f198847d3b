"""Maintains a report: `refresh`, `prune`, `views` and `scrub`."""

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
from pipeline.history.states import History, Progress, sweep_history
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
from pipeline.support.formatting import format_count
from pipeline.support.storage import Location, redact, translate_s3_errors


class PruneResult(NamedTuple):
    dates: list[date]
    dead_runs: int


def refresh(store: Store, *, check_files: bool = True, progress: Progress | None = None) -> History:
    """Stores the history that a report lacks. Without `check_files`, it trusts file names."""

    def complete(history: History) -> None:
        history.note_secrets()
        history.build_missing(check_files=check_files)

    try:
        return _write_history(store, complete, progress)
    finally:
        with store.warn_if_cleanup_fails(
            "they are never read, but take up space and may hold secrets"
        ):
            sweep_history(store.report)


def refresh_report(report: Location, progress: Progress, warn: Callable[[str], None]) -> list[date]:
    """Stores the history that a report lacks, and returns the dates that it stored."""
    # This refuses a folder that is no report, before anything is made in it.
    store = store_at(Snapshot.of(report).report)
    dates = refresh(store, progress=progress).built_dates
    for warning in store.warnings:
        warn(warning)
    return dates


def prune(report: Location, keep_days: int, warn: Callable[[str], None]) -> PruneResult:
    """Removes old dates. Keeps today, the `keep_days` days before it, and always the newest date.

    If the newest date is damaged, the newest undamaged date stays too.
    """
    store, dates = store_at(report), published_dates(report)
    dead_runs = store.sweep()
    old = {day for day in dates[:-1] if (today() - day).days > keep_days}
    if old:
        old.discard(_newest_whole_date(report))
        with _explain_full_disk(report, max(old, default=date.min)):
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
    return PruneResult(sorted(old), dead_runs)


def export_views(report: Location, warn: Callable[[str], None]) -> str:
    """Returns the views' SQL, after storing the history in the report or, failing that, a cache."""
    # Imported here because every run loads this module, and most runs do not need DuckDB.
    from pipeline.query.views import stock_sql

    store, cache = store_at(Snapshot.of(report).report), None
    try:
        try:
            with translate_s3_errors():
                refresh(store)
        except DamagedDateError:
            raise
        except (OSError, TwindiffError) as error:
            cache = _make_cache_folder(report)
            if _fill_cache(cache, report):
                warn(
                    redact(f"{report} cannot be written ({error}), so these views show")
                    + f" today's history from {cache}; print them again for later dates"
                )
        for run in Snapshot.of(report).runs:
            run.require_intact()
    except DamagedDateError as error:
        warn(f"a stock DuckDB may fail to load these views, or miss rows, as {error}")
    snapshot = Snapshot.of(report)
    for warning in scrub_warnings(snapshot):
        warn(warning)
    return stock_sql(History(snapshot, folder=cache))


def scrub_warnings(snapshot: Snapshot) -> list[str]:
    """Returns a warning if stored files hold values that have since become secret."""
    if not (dates := [run.run_date for run in snapshot.runs if run.is_exposed]):
        return []
    return [
        f"the files of {format_count(len(dates), 'date')}, up to {dates[-1]}, hold values that are"
        " secret now. twindiff shows them masked, but other tools do not until you run"
        f" twindiff scrub {shlex.quote(str(snapshot.report))}"
    ]


def _write_history(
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
    """Stores what kept dates need of the old ones. A damaged old date in the way is removed."""
    while True:
        try:
            _write_history(store, lambda history: history.store_pruned_before(first_kept))
            return
        except DamagedDateError as error:
            if error.run_date not in old.intersection(published_dates(store.report)):
                raise
            store.withdraw(error.run_date)


@contextmanager
def _explain_full_disk(report: Location, last_pruned: date) -> Iterator[None]:
    """Says how much room `prune` needs: at most the states of `last_pruned` and the next date."""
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
            run.require_intact()
            return run.run_date
    return None


def _make_cache_folder(report: Location) -> Location:
    name = hashlib.sha256(os.fsencode(report.real_path())).hexdigest()[:16]
    cache = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twindiff" / name
    os.makedirs(cache.path, mode=0o700, exist_ok=True)
    return cache


def _fill_cache(cache: Location, report: Location) -> bool:
    """Leaves in the cache just the states that the report lacks. Returns whether there are any."""
    history = History(Snapshot.of(report), folder=cache, scratch=cache)
    history.build_missing(check_files=True)
    for folder in history.unused_folders():
        if folder.parent() == cache:
            folder.remove_folder()
    return not history.is_stored()


def scrub(report: Location, on_done: Callable[[date, list[str]], None], *, dry_run: bool) -> None:
    """Rewrites the dates that hold values which have become secret since they ran.

    `on_done` gets each such date and its tables that held secrets. A damaged date cannot be
    checked, so its error is raised, but only after all other dates are done.
    """
    snapshot, store = Snapshot.of(report), store_at(report)
    damage = []
    # A `Run`'s masked copies are deleted with it, so a new one per date keeps scratch space small.
    for run in map(replace, snapshot.runs):
        try:
            if changed := _tables_with_secrets(run):
                if not dry_run:
                    _publish_masked(run, store)
                on_done(run.run_date, changed)
        except DamagedDateError as error:
            if run.manifest and read_manifest(report, run.run_date) != run.manifest:
                raise TransientError(f"{report} changed while it was read; try again") from None
            damage.append(error)
    if not dry_run:
        # Secrets may remain in the input of a killed run, or in files that a killed scrub replaced.
        store.sweep()
        refresh(store)
    if damage:
        raise damage[0]


def _tables_with_secrets(run: Run) -> list[str]:
    if run.manifest is None:
        raise run.damage(MANIFEST)
    if not run.may_be_exposed:
        return []
    tables = [table for table in run.tables if any(map(run.masked.copy_of, run.files_of(table)))]
    return tables + ["manifest"] * (run.masked.manifest().rules != run.manifest.rules)


def _publish_masked(run: Run, store: Store) -> None:
    """Publishes the masked copy of a run as a rerun would, with new file names."""
    manifest, names = run.masked.manifest(), []
    with store.draft(run.run_date, shared=False) as draft:
        for number, name in enumerate(run.files):
            names.append(draft.file_named(name.partition("/")[0], number))
            run.file(name).copy_to(draft.folder / names[-1])
        masked = msgspec.structs.replace(manifest, run_id=draft.run_id, files=names)
        store.publish(draft, masked, instead_of=manifest.run_id)
