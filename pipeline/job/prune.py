"""Removes old dates from a report, and what dead runs left."""

from datetime import date
from typing import NamedTuple

from pipeline.base.report_format import published_dates, today
from pipeline.base.storage import Location
from pipeline.publish.stores import store_at


class Pruned(NamedTuple):
    dates: list[date]
    dead_runs: int


def prune(report: Location, keep_days: int) -> Pruned:
    """Keeps today and the `keep_days` days before it, and always the newest date."""
    store = store_at(report)
    dead_runs = store.sweep()
    old = [day for day in published_dates(report)[:-1] if (today() - day).days > keep_days]
    for run_date in old:
        store.withdraw(run_date)
    store.sweep()
    return Pruned(old, dead_runs)
