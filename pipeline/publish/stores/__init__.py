"""The places where a report can lie."""

from pipeline.base.storage import Location
from pipeline.publish.stores.disk import DiskStore
from pipeline.publish.stores.objects import ObjectStore
from pipeline.publish.stores.store import Store


def store_at(report: Location) -> Store:
    return DiskStore(report) if report.is_local else ObjectStore(report)
