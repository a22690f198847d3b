"""Publishes runs to a report on a disk or in object storage."""

from pipeline.report.stores.disk import DiskStore
from pipeline.report.stores.objects import ObjectStore
from pipeline.report.stores.store import Store
from pipeline.support.storage import Location


def store_at(report: Location) -> Store:
    return DiskStore(report) if report.is_local else ObjectStore(report)
