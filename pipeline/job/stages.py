"""The whole job, stage by stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from pipeline.base.scratch_db import read_batches, scratch_db
from pipeline.base.tables import DOCUMENTS, Table
from pipeline.job.counts import RunTally
from pipeline.job.diagnosis import require_something_compared, warnings_of
from pipeline.job.manifest import Stopwatch, manifest_of, summary_of
from pipeline.job.preflight import CheckedJob, require_same_fleet
from pipeline.job.shard import ShardTask, compare_shard
from pipeline.job.summary import Summary
from pipeline.publish.draft import Draft
from pipeline.publish.rows import documents_without_records
from pipeline.publish.stores.store import Store
from pipeline.publish.writer import TableWriter, finish_tables
from pipeline.read.files.finding import unchanged
from pipeline.read.intake import take_in
from pipeline.read.inventory.matching import Coverage, Inventory
from pipeline.read.pairing.ids import settle_ids
from pipeline.read.pairing.shuffle import make_shards
from pipeline.read.pairing.spill import SpillFile
from pipeline.rules.files import rules_to_json
from pipeline.rules.validation import require_labels
from pipeline.workers.pools import Workers

_SILENT = "silent"

MatchRecords = Callable[[list[SpillFile]], tuple[list[SpillFile], Coverage | None]]


def run_stages(checked: CheckedJob, store: Store, draft: Draft, workers: Workers) -> Summary:
    job, watch = checked.job, Stopwatch(checked.started)

    with watch.timing("read"):
        with using_inventory(checked, draft) as match_with_inventory:
            with unchanged(list(checked.feeds.values())):
                spilled, feeds = take_in(checked.files, job.layout, draft.scratch, workers)
            spilled, inventory = match_with_inventory(spilled)
        outcomes = settle_ids(spilled, job.layout, draft.scratch)
        shards = make_shards(spilled, outcomes, draft.scratch, workers)

    with watch.timing("compare"):
        rules, tally = rules_to_json(checked.rules_at_work), RunTally(feeds, inventory)
        only_deviations = job.only_deviations or job.dry_run
        tasks = [ShardTask(shard, draft, rules, job.layout, only_deviations) for shard in shards]
        results = workers.map("comparing", compare_shard, tasks)
        workers.close()
        for shard, result in zip(shards, results, strict=True):
            tally.feeds[shard.file.feed] += result.records
            tally.pairs += result.pairs
        require_something_compared(checked, tally)

    with watch.timing("finish"):
        written = [
            *(result.tables for result in results),
            write_silent_devices(checked, draft, len(shards), tally),
        ]
        files = finish_tables(draft, written)
        warnings = warnings_of(checked, tally, draft)

    summary = summary_of(checked, draft, tally, warnings, watch)
    if job.dry_run:
        from pipeline.job.dry_run import against_the_published

        secrets = checked.redactor.secrets(tally.pairs.secret_labels)
        return against_the_published(summary, draft, files, checked.report, secrets)
    require_same_fleet(checked.report, job.name)
    published = store.publish(draft, manifest_of(checked, summary, tally, files, watch))
    return replace(summary, replaces=[run.run_id for run in published.replaces])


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
        yield lambda spilled: inventory.match(spilled, job.layout, draft.scratch / _SILENT)


def write_silent_devices(
    checked: CheckedJob, draft: Draft, number: int, tally: RunTally
) -> list[Table]:
    """Writes and counts their documents, as one more shard. Returns the tables that it wrote."""
    if not tally.without_record:
        return []
    with TableWriter(DOCUMENTS, draft.shard_file(DOCUMENTS, number)) as writer:
        for devices in read_batches(draft.scratch / _SILENT):
            shown = checked.redactor.masked_labels(pa.table(devices), tally.pairs.secret_labels)
            writer.write(documents_without_records(shown))
    tally.pairs.documents += tally.without_record
    tally.pairs.silent += tally.without_record
    return [DOCUMENTS]
