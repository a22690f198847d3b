"""Removes old dates from a report, and what dead runs left."""

from contextlib import suppress
from datetime import date
from typing import NamedTuple

from pipeline.base.report_format import DamagedDateError, published_dates, today
from pipeline.base.storage import Location
from pipeline.history.snapshot import Snapshot
from pipeline.publish.stores import store_at
from pipeline.report.damage import require_whole


class Pruned(NamedTuple):
    dates: list[date]
    dead_runs: int


def prune(report: Location, keep_days: int) -> Pruned:
    """Keeps today and the `keep_days` days before it, and always the newest date.

    If that is damaged, the newest whole one stays too.
    """
    store = store_at(report)
    dead_runs = store.sweep()
    old = [day for day in published_dates(report)[:-1] if (today() - day).days > keep_days]
    if old:
        newest_whole = _newest_whole_date(report)
        old = [day for day in old if day != newest_whole]
    for run_date in old:
        store.withdraw(run_date)
    store.sweep()
    return Pruned(old, dead_runs)


def _newest_whole_date(report: Location) -> date | None:
    for run in reversed(Snapshot.of(report).runs):
        with suppress(DamagedDateError):
            require_whole(run)
            return run.run_date
    return None
