"""The whole job, stage by stage."""

from pipeline.base.tally import Tally
from pipeline.job.diagnosis import require_something_compared, warnings_of
from pipeline.job.manifest import Stopwatch, manifest_of, summary_of
from pipeline.job.preflight import RunPlan
from pipeline.job.shard import ShardTask, compare_shard
from pipeline.job.summary import Summary
from pipeline.publish.draft import Draft
from pipeline.publish.stores.store import Store
from pipeline.publish.totals import finish_tables
from pipeline.read.intake import take_in
from pipeline.read.pairing.ids import settle_ids
from pipeline.read.pairing.shuffle import make_shards
from pipeline.rules.files import rules_to_json
from pipeline.workers.pools import Workers


def run_stages(plan: RunPlan, store: Store, draft: Draft, workers: Workers) -> Summary:
    job, tally, watch = plan.job, Tally(), Stopwatch(plan.started)

    with watch.timing("read"):
        parts = take_in(plan.files, job.layout, draft.scratch, workers, tally)
        shards = make_shards(parts, settle_ids(parts, job.layout, draft.scratch), workers)

    with watch.timing("compare"):
        rules = rules_to_json(plan.rules)
        tasks = [ShardTask(shard, draft, rules, job.only_deviations) for shard in shards]
        results = workers.map("comparing", compare_shard, tasks)
        for _, counted in results:
            tally.add(counted)
        require_something_compared(plan, tally)

    with watch.timing("finish"):
        files, worst_paths = finish_tables(draft, [tables for tables, _ in results])
        warnings = warnings_of(plan, tally, draft)

    summary = summary_of(plan, draft, tally, worst_paths, warnings, watch)
    store.publish(draft, files, manifest_of(plan, summary, tally, files, watch))
    return summary
