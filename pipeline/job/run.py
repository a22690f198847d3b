"""Runs a job: checks it, starts the workers, runs the stages, and stores the history."""

from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa

from pipeline.job.preflight import preflight, require_plausible_date
from pipeline.job.settings import Job
from pipeline.job.summary import Summary
from pipeline.report.stores import store_at
from pipeline.report.stores.store import Store, temporary_draft
from pipeline.support.errors import TransientError
from pipeline.support.storage import redact, translate_s3_errors
from pipeline.support.workers import Progress, start_workers


def run(job: Job, *, progress: Progress | None = None) -> Summary:
    """Compares a fleet, publishes its report, and then stores the history.

    An error before that last step publishes nothing. A failure to store the history is only a
    warning, and an interrupt while it is stored leaves the date published.
    A dry run publishes nothing, and returns a `DryRunSummary`.
    `progress` is called with the name of a stage, its finished tasks, and all its tasks.
    Raises `UsageError` if a retry will not help, and `TransientError` if it may.
    """
    if job.metrics is None or job.dry_run:
        return _run(job, progress)
    from pipeline.job.metrics import run_with_metrics

    return run_with_metrics(job.metrics, job.name, lambda: _run(job, progress))


def _run(job: Job, progress: Progress | None) -> Summary:
    try:
        with translate_s3_errors():
            return _check_and_run(job, progress)
    except OSError as error:
        raise TransientError(redact(f"the run failed, and published nothing: {error}")) from error


def _check_and_run(job: Job, progress: Progress | None) -> Summary:
    require_plausible_date(job)
    checked = preflight(job)
    store = store_at(checked.report)
    shared = job.scheduler is not None
    # A dry run leaves the report untouched, unless a cluster needs storage that all can reach.
    is_temporary = job.dry_run and not shared
    with (
        temporary_draft(checked.run_date)
        if is_temporary
        else store.draft(checked.run_date, shared=shared) as draft
    ):
        checked.save_standard_input(draft.scratch)
        # The workers are stopped first, so that none still writes when the draft is removed.
        with start_workers(
            job.workers, job.scheduler, checked.weight, progress, may_grow=checked.has_streams
        ) as workers:
            # Imported this late so that the worker processes start up meanwhile.
            from pipeline.job.stages import run_stages

            summary = run_stages(checked, store, draft, workers)
    if not job.dry_run:
        summary = _store_history(summary, store, progress)
    return replace(
        summary,
        warnings=[*summary.warnings, *store.warnings],
        seconds=round((datetime.now(UTC) - checked.started).total_seconds(), 3),
    )


def _store_history(summary: Summary, store: Store, progress: Progress | None) -> Summary:
    """Stores the history, and returns the summary with the history's device counts.

    The date is published by now, so no failure here fails the run.
    """
    from pipeline.history.snapshot import read_report
    from pipeline.history.states import History
    from pipeline.job.upkeep import refresh, scrub_warnings

    def show_progress(done: int, steps: int) -> None:
        if progress and steps > 1:
            progress("catching up on the history", done, steps)

    # Polars has an allocator of its own, and cannot reuse what the batches have left behind.
    pa.default_memory_pool().release_unused()
    report, day, warnings = store.report, summary.run_date, list(summary.warnings)
    try:
        history = refresh(store, check_files=False, progress=show_progress)
        # A concurrent run may have outdated the history again. That run will refresh it.
        standing = read_report(report, lambda snapshot: History(snapshot.until(day)).standing())
    except Exception as error:
        failure = f"the date is published, but its history was not stored ({error})"
        remedy = f"readers work it out until twindiff refresh {report} succeeds"
        return replace(summary, warnings=[*warnings, redact(f"{failure}; {remedy}")])
    warnings += scrub_warnings(history.snapshot)
    if history.pruned and history.is_pruned(day):
        warnings.append(
            f"the report is pruned up to {history.pruned.run_date}, so this date stands alone:"
            " it is compared with no other, and no other with it"
        )
    return replace(summary, **vars(standing), warnings=warnings)
