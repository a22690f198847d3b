"""The whole job, stage by stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from pipeline.job.counts import RunTally
from pipeline.job.diagnosis import collect_warnings, require_something_compared
from pipeline.job.manifest import Stopwatch, build_manifest, build_summary
from pipeline.job.preflight import CheckedJob, require_same_fleet
from pipeline.job.refusals import (
    require_labels_found,
    require_no_lost_devices,
    require_usable_feeds,
)
from pipeline.job.shard import ShardTask, build_silent_documents, compare_shard
from pipeline.job.summary import Summary
from pipeline.read.files.finding import failing_on_change
from pipeline.read.intake import read_feeds
from pipeline.read.inventory import Coverage, Inventory
from pipeline.read.pairing.batch import SpillFile, read_batches
from pipeline.read.pairing.ids import settle_ids
from pipeline.read.pairing.shards import Shard, make_shards
from pipeline.report.stores.store import Draft, Store
from pipeline.report.tables import DOCUMENTS, PEER_PATHS, Table
from pipeline.report.writer import TableWriter, finish_tables
from pipeline.rules.effects import require_secrets_found
from pipeline.rules.files import pack_rules, rules_in_force
from pipeline.support.sql import scratch_db
from pipeline.support.workers import Workers
from pipeline.targets.layers.files import read_layers
from pipeline.targets.layers.targets import LayeredTargets, find_device_stems
from pipeline.targets.source import TargetSource

_SILENT_FILE, _LAYERS_FILE = "silent", "layers"
"""Files in scratch space."""

_MatchRecords = Callable[[list[SpillFile]], tuple[list[SpillFile], Coverage | None]]


def run_stages(checked: CheckedJob, store: Store, draft: Draft, workers: Workers) -> Summary:
    job, watch = checked.job, Stopwatch(checked.started)
    tally, files = write_tables(checked, draft, workers, watch)
    require_labels_found(checked, tally)
    require_something_compared(checked, tally)
    summary = build_summary(checked, draft, tally, collect_warnings(checked, tally, draft), watch)
    manifest = build_manifest(checked, summary, tally, files, watch)
    if job.dry_run:
        from pipeline.job.dry_run import compare_with_published

        return compare_with_published(summary, draft, manifest, checked.report)
    require_same_fleet(checked.report, job.name)
    if not job.replace:
        require_no_lost_devices(checked.report, draft, files)
    published = store.publish(draft, manifest)
    return replace(summary, replaces=[run.run_id for run in published.replaces])


def write_tables(
    checked: CheckedJob, draft: Draft, workers: Workers, watch: Stopwatch
) -> tuple[RunTally, list[str]]:
    """Reads, compares and writes the tables. Returns the counts, and the draft's files."""
    job = checked.job

    with watch.timing("read"):
        with _open_inventory(checked, draft) as match_with_inventory:
            is_own, stored = checked.own_files.includes, draft.scratch / _LAYERS_FILE
            layers = read_layers(checked.layers, is_own, job.layout, stored, workers)
            with failing_on_change(list(checked.feeds.values())):
                spilled, feeds = read_feeds(checked.files, job.layout, draft.scratch, workers)
            require_usable_feeds(checked, feeds)
            spilled, inventory = match_with_inventory(spilled)
        outcomes = settle_ids(spilled, job.layout, draft.scratch)
        shards = make_shards(spilled, outcomes, draft.scratch, workers)

    rules = pack_rules(checked.rules, checked.secrets)
    tally = RunTally(feeds, inventory, layers)
    with watch.timing("targets"):
        sources = _make_target_sources(checked, draft, shards, rules, workers, tally)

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
        # Rows that belong to no shard are written as one extra shard.
        others = _write_silent_devices(checked, draft, len(shards), sources, tally)
        others += [PEER_PATHS] if checked.peers else []
        files = finish_tables(draft, [*(result.tables for result in results), others])
    return tally, files


@contextmanager
def _open_inventory(checked: CheckedJob, draft: Draft) -> Iterator[_MatchRecords]:
    """Reads the inventory before the long work, to fail early. Yields a matcher for records."""
    job = checked.job
    if checked.inventory is None:
        yield lambda spilled: (spilled, None)
        return
    with scratch_db(draft.scratch) as db:
        inventory = Inventory(db, checked.inventory, job.inventory_id, job.layout)
        checked.require_labels({*checked.label_names, *inventory.labels})
        yield lambda spilled: inventory.match(spilled, draft.scratch / _SILENT_FILE)


def _make_target_sources(
    checked: CheckedJob,
    draft: Draft,
    shards: list[Shard],
    rules: bytes,
    workers: Workers,
    tally: RunTally,
) -> list[TargetSource]:
    """Returns each shard's target source. For peers, this votes and writes `peer_paths`."""
    if checked.layers:
        templates = tuple(layer.template for layer in checked.layers)
        device_stems = find_device_stems(checked.layers, [shard.file for shard in shards])
        return [LayeredTargets(templates, draft.scratch / _LAYERS_FILE, device_stems)] * len(shards)
    if not checked.peers:
        return [TargetSource()] * len(shards)
    # Imported here because they load DuckDB, which runs without peers do not need.
    from pipeline.targets.peers.majority import find_majorities
    from pipeline.targets.peers.memory import CurrentRun

    with TableWriter(PEER_PATHS, draft.shard_file(PEER_PATHS, len(shards))) as writer:

        def publish(rows: pa.Table) -> None:
            writer.write(checked.labels.mask(rows, tally.pairs.secret_labels))

        writer.open()
        current = CurrentRun(
            checked.report,
            checked.run_date,
            checked.peers.by,
            vars(checked.job.layout),
            checked.secrets,
            rules_in_force(checked.rules),
        )
        targets, tally.earlier_peers_date = find_majorities(
            checked.peers, current, shards, rules, draft.scratch, workers, publish
        )
        return [*targets]


def _write_silent_devices(
    checked: CheckedJob, draft: Draft, number: int, sources: list[TargetSource], tally: RunTally
) -> list[Table]:
    """Writes and counts the devices that only the inventory knows. Returns the tables written."""
    if not (tally.without_record and sources):
        return []
    with TableWriter(DOCUMENTS, draft.shard_file(DOCUMENTS, number)) as writer:
        for devices in read_batches(draft.scratch / _SILENT_FILE):
            sources[0].note_uncompared(pa.table(devices), tally.pairs.targets)
            masked = checked.labels.mask(pa.table(devices), tally.pairs.secret_labels)
            writer.write(build_silent_documents(masked))
            tally.pairs.note_labels(masked)
    tally.pairs.documents += tally.without_record
    tally.pairs.silent += tally.without_record
    return [DOCUMENTS]
