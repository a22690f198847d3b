"""The whole job, stage by stage."""

from pipeline.diagnosis import require_something_compared, warnings_of
from pipeline.plan import RunPlan
from pipeline.publish.draft import Draft
from pipeline.publish.manifest import Stopwatch, manifest_of, summary_of
from pipeline.publish.store import Store
from pipeline.publish.totals import finish_tables
from pipeline.read.intake import take_in
from pipeline.read.ledger import settle_ids
from pipeline.read.shards import make_shards
from pipeline.rules.files import rules_to_json
from pipeline.shard import ShardTask, compare_shard
from pipeline.summary import Summary
from pipeline.tally import Tally
from pipeline.workers import Workers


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
