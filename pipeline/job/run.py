"""Runs a job."""

from dataclasses import replace

from pipeline.base.errors import TransientError
from pipeline.base.storage import redact, s3_errors
from pipeline.job.preflight import preflight
from pipeline.job.settings import Job
from pipeline.job.summary import Summary
from pipeline.publish.draft import temporary_draft
from pipeline.publish.stores import store_at
from pipeline.workers.pools import Progress, start_workers


def run(job: Job, *, progress: Progress | None = None) -> Summary:
    """Compares a fleet and publishes its report, or raises and publishes nothing.

    A dry run publishes nothing either, and returns a `DryRunSummary`.
    `progress` is called with the name of a stage, its finished tasks, and all its tasks.
    Raises `UsageError` if a retry will not help, and `TransientError` if it may.
    """
    if job.metrics is None or job.dry_run:
        return _run(job, progress)
    from pipeline.job.metrics import recording

    return recording(job.metrics, job.name, lambda: _run(job, progress))


def _run(job: Job, progress: Progress | None) -> Summary:
    try:
        with s3_errors():
            return _check_and_run(job, progress)
    except OSError as error:
        raise TransientError(redact(f"the run failed, and published nothing: {error}")) from error


def _check_and_run(job: Job, progress: Progress | None) -> Summary:
    checked = preflight(job)
    store = store_at(checked.report)
    shared = job.scheduler is not None
    # A dry run leaves the report untouched, unless a cluster needs a place that all can reach.
    is_apart = job.dry_run and not shared
    # The workers are stopped first, so that none still writes when the draft is removed.
    with (
        temporary_draft(checked.run_date)
        if is_apart
        else store.draft(checked.run_date, shared=shared) as draft,
        start_workers(job.workers, job.scheduler, checked.weight, progress) as workers,
    ):
        # Imported this late so that all processes load the heavy libraries at the same time.
        from pipeline.job.stages import run_stages

        summary = run_stages(checked, store, draft, workers)
    return replace(summary, warnings=[*summary.warnings, *store.warnings])
