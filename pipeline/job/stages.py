"""The whole job, stage by stage."""

from pipeline.job.diagnosis import require_something_compared, warnings_of
from pipeline.job.manifest import Stopwatch, manifest_of, summary_of
from pipeline.job.preflight import CheckedJob
from pipeline.job.shard import ShardTask, compare_shard
from pipeline.job.summary import Summary
from pipeline.job.tally import RunTally
from pipeline.publish.draft import Draft
from pipeline.publish.stores.store import Store
from pipeline.publish.totals import finish_tables
from pipeline.read.files.finding import unchanged
from pipeline.read.intake import take_in
from pipeline.read.pairing.ids import settle_ids
from pipeline.read.pairing.shuffle import make_shards
from pipeline.rules.files import rules_to_json
from pipeline.workers.pools import Workers


def run_stages(checked: CheckedJob, store: Store, draft: Draft, workers: Workers) -> Summary:
    job, watch = checked.job, Stopwatch(checked.started)

    with watch.timing("read"):
        with unchanged(list(checked.feeds.values())):
            spilled, feeds = take_in(checked.files, job.layout, draft.scratch, workers)
        shards = make_shards(spilled, settle_ids(spilled, job.layout, draft.scratch), workers)

    with watch.timing("compare"):
        rules, tally = rules_to_json(checked.rules_at_work), RunTally(feeds)
        tasks = [
            ShardTask(shard, draft, rules, job.layout, job.only_deviations) for shard in shards
        ]
        results = workers.map("comparing", compare_shard, tasks)
        for shard, result in zip(shards, results, strict=True):
            tally.feeds[shard.file.feed] += result.records
            tally.pairs += result.pairs
        require_something_compared(checked, tally)

    with watch.timing("finish"):
        files = finish_tables(draft, [result.tables for result in results])
        warnings = warnings_of(checked, tally, draft)

    summary = summary_of(checked, draft, tally, warnings, watch)
    store.publish(draft, files, manifest_of(checked, summary, tally, files, watch))
    return summary
