"""The inventory's part in a run: its labels, and documents for the devices with no record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from pipeline.base.scratch_db import scratch_db
from pipeline.base.tables import DOCUMENTS, Table
from pipeline.job.preflight import CheckedJob
from pipeline.job.tally import RunTally
from pipeline.publish.draft import Draft
from pipeline.publish.rows import documents_without_records
from pipeline.publish.writer import TableWriter
from pipeline.read.inventory.matching import Coverage, Inventory
from pipeline.read.pairing.spill import SpillFile
from pipeline.rules.validation import require_labels

_UNHEARD = "unheard"

MatchRecords = Callable[[list[SpillFile]], tuple[list[SpillFile], Coverage | None]]


@contextmanager
def using_inventory(checked: CheckedJob, draft: Draft) -> Iterator[MatchRecords]:
    """Reads the inventory first, so that a fault in it shows before the long work."""
    job = checked.job
    if checked.inventory is None:
        yield lambda spilled: (spilled, None)
        return
    with scratch_db(draft.scratch) as db:
        inventory = Inventory(db, checked.inventory, job.inventory_id)
        require_labels(checked.rules, {*job.layout.labels, *inventory.labels}, "the set of rules")
        yield lambda spilled: inventory.match(spilled, job.layout, draft.scratch / _UNHEARD)


def write_unheard(draft: Draft, number: int, tally: RunTally) -> list[Table]:
    """Writes and counts their documents, as one more shard. Returns the tables that it wrote."""
    if not tally.without_record:
        return []
    with (
        (draft.scratch / _UNHEARD).open() as stream,
        TableWriter(DOCUMENTS, draft.shard_file(DOCUMENTS, number)) as writer,
    ):
        for devices in pa.ipc.open_stream(stream):
            writer.write(documents_without_records(pa.table(devices)))
    tally.pairs.documents += tally.without_record
    tally.pairs.silent += tally.without_record
    return [DOCUMENTS]
