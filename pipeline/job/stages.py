"""The whole job, stage by stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from pipeline.job.counts import RunTally
from pipeline.job.diagnosis import (
    require_something_compared,
    warnings_of,
)
from pipeline.job.manifest import Stopwatch, manifest_of, summary_of
from pipeline.job.preflight import CheckedJob, require_same_fleet
from pipeline.job.refusals import require_labels_found, require_no_loss, require_sound_feeds
from pipeline.job.shard import ShardTask, compare_shard, documents_without_records
from pipeline.job.summary import Summary
from pipeline.read.files.finding import unchanged
from pipeline.read.intake import take_in
from pipeline.read.inventory import Coverage, Inventory
from pipeline.read.pairing.batch import SpillFile, read_batches
from pipeline.read.pairing.ids import settle_ids
from pipeline.read.pairing.shards import Shard, make_shards
from pipeline.report.stores.store import Draft, Store
from pipeline.report.tables import DOCUMENTS, PEER_PATHS, Table
from pipeline.report.writer import TableWriter, finish_tables
from pipeline.rules.book import pack_rules, rules_in_force
from pipeline.rules.effects import require_secrets_found
from pipeline.support.sql import scratch_db
from pipeline.support.workers import Workers
from pipeline.targets.layers.files import read_layers
from pipeline.targets.layers.targets import LayeredTargets, stems_of_devices
from pipeline.targets.source import TargetSource

_SILENT, _LAYERS = "silent", "layers"
"""Files in scratch space."""

MatchRecords = Callable[[list[SpillFile]], tuple[list[SpillFile], Coverage | None]]


def run_stages(checked: CheckedJob, store: Store, draft: Draft, workers: Workers) -> Summary:
    job, watch = checked.job, Stopwatch(checked.started)
    tally, files = write_tables(checked, draft, workers, watch)
    require_labels_found(checked, tally)
    require_something_compared(checked, tally)
    summary = summary_of(checked, draft, tally, warnings_of(checked, tally, draft), watch)
    manifest = manifest_of(checked, summary, tally, files, watch)
    if job.dry_run:
        from pipeline.job.dry_run import against_the_published

        return against_the_published(summary, draft, manifest, checked.report)
    require_same_fleet(checked.report, job.name)
    if not job.replace:
        require_no_loss(checked.report, draft, files)
    published = store.publish(draft, manifest)
    return replace(summary, replaces=[run.run_id for run in published.replaces])


def write_tables(
    checked: CheckedJob, draft: Draft, workers: Workers, watch: Stopwatch
) -> tuple[RunTally, list[str]]:
    """Reads and compares. Returns what was counted, and the files that the draft has then."""
    job = checked.job

    with watch.timing("read"):
        with using_inventory(checked, draft) as match_with_inventory:
            layers = read_layers(
                checked.layers, checked.own.hold, job.layout, draft.scratch / _LAYERS, workers
            )
            with unchanged(list(checked.feeds.values())):
                spilled, feeds = take_in(checked.files, job.layout, draft.scratch, workers)
            require_sound_feeds(checked, feeds)
            spilled, inventory = match_with_inventory(spilled)
        outcomes = settle_ids(spilled, job.layout, draft.scratch)
        shards = make_shards(spilled, outcomes, draft.scratch, workers)

    rules = pack_rules(checked.rules, checked.secrets)
    tally = RunTally(feeds, inventory, layers)
    with watch.timing("targets"):
        sources = target_sources(checked, draft, shards, rules, workers, tally)

    with watch.timing("compare"):
        only_deviations = job.only_deviations or job.dry_run
        tasks = [
            ShardTask(shard, draft, rules, job.layout, only_deviations, source)
            for shard, source in zip(shards, sources, strict=True)
        ]
        results = workers.map("comparing", compare_shard, tasks)
        workers.close()
        for shard, result in zip(shards, results, strict=True):
            tally.feeds[shard.file.feed] += result.records
            tally.pairs += result.pairs
    require_secrets_found(checked.rules, tally.pairs.effects)

    with watch.timing("finish"):
        # What is not of any shard is written as one more.
        others = write_silent_devices(checked, draft, len(shards), sources, tally)
        others += [PEER_PATHS] if checked.peers else []
        files = finish_tables(draft, [*(result.tables for result in results), others])
    return tally, files


@contextmanager
def using_inventory(checked: CheckedJob, draft: Draft) -> Iterator[MatchRecords]:
    """Reads the inventory first, so that a fault in it shows before the long work."""
    job = checked.job
    if checked.inventory is None:
        yield lambda spilled: (spilled, None)
        return
    with scratch_db(draft.scratch) as db:
        inventory = Inventory(db, checked.inventory, job.inventory_id, job.layout)
        checked.require_labels({*checked.label_names, *inventory.labels})
        yield lambda spilled: inventory.match(spilled, draft.scratch / _SILENT)


def target_sources(
    checked: CheckedJob,
    draft: Draft,
    shards: list[Shard],
    rules: bytes,
    workers: Workers,
    tally: RunTally,
) -> list[TargetSource]:
    """Returns one for each shard. Under peers this finds them, and writes `peer_paths`."""
    if checked.layers:
        templates = tuple(layer.template for layer in checked.layers)
        own_stems = stems_of_devices(checked.layers, [shard.file for shard in shards])
        return [LayeredTargets(templates, draft.scratch / _LAYERS, own_stems)] * len(shards)
    if not checked.peers:
        return [TargetSource()] * len(shards)
    # They load DuckDB, which the workers of other runs do without.
    from pipeline.targets.peers.majority import find_majorities
    from pipeline.targets.peers.memory import Tonight

    with TableWriter(PEER_PATHS, draft.shard_file(PEER_PATHS, len(shards))) as writer:

        def publish(rows: pa.Table) -> None:
            writer.write(checked.labels.mask(rows, tally.pairs.secret_labels))

        writer.open()
        tonight = Tonight(
            checked.report,
            checked.run_date,
            checked.peers.by,
            vars(checked.job.layout),
            checked.secrets,
            rules_in_force(checked.rules),
        )
        targets, tally.remembered = find_majorities(
            checked.peers, tonight, shards, rules, draft.scratch, workers, publish
        )
        return [*targets]


def write_silent_devices(
    checked: CheckedJob, draft: Draft, number: int, sources: list[TargetSource], tally: RunTally
) -> list[Table]:
    """Writes and counts their documents. Returns the tables that it wrote."""
    if not (tally.without_record and sources):
        return []
    with TableWriter(DOCUMENTS, draft.shard_file(DOCUMENTS, number)) as writer:
        for devices in read_batches(draft.scratch / _SILENT):
            sources[0].note_unseen(pa.table(devices), tally.pairs.targets)
            shown = checked.labels.mask(pa.table(devices), tally.pairs.secret_labels)
            writer.write(documents_without_records(shown))
            tally.pairs.note_labels(shown)
    tally.pairs.documents += tally.without_record
    tally.pairs.silent += tally.without_record
    return [DOCUMENTS]
