"""The command that compares a fleet."""

import shlex
from typing import Annotated, Any

import typer

from pipeline.base.storage import Location
from pipeline.cli.arguments import Labels, RulesFiles, option, parse_date, parse_labels
from pipeline.cli.formats import to_json
from pipeline.cli.terminal import say, say_changes, say_summary, showing_progress
from pipeline.job.summary import DryRunSummary, Summary
from pipeline.read.layout import PresetName
from pipeline.workers.process import become_a_worker


def run(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Files, folders, globs or URLs with pairs."),
    ] = None,
    job: Annotated[
        str | None, option("FILE", "Take these flags from a file. A flag beats the file.")
    ] = None,
    out: Annotated[str | None, option("DIR", "The report: a folder or a URL.")] = None,
    name: Annotated[
        str | None,
        option("NAME", "The fleet's name, which keeps other fleets out of its report.", "--name"),
    ] = None,
    rules: RulesFiles = None,
    run_date: Annotated[
        str | None, option("YYYY-MM-DD", "The date to publish as. Today in UTC if not given.")
    ] = None,
    target: Annotated[
        list[str] | None, option("FILES", "A feed of targets, in place of INPUT. Repeatable.")
    ] = None,
    observed: Annotated[
        list[str] | None, option("FILES", "The feed of observed documents. Repeatable.")
    ] = None,
    preset: Annotated[PresetName | None, typer.Option(help="Read this platform's export.")] = None,
    format_: Annotated[
        str | None,
        option("jsonl|json|parquet|yaml", "For files whose name does not tell.", "--format"),
    ] = None,
    id_from_path: Annotated[
        bool, typer.Option("--id-from-path", help="Each file is one document, named by its path.")
    ] = False,
    id_at: Annotated[str | None, option("P", "Where the id is, if not at /doc_id.")] = None,
    target_id_at: Annotated[
        str | None, option("P", "The same for the target feed, if it differs.")
    ] = None,
    target_at: Annotated[str | None, option("P", "Where the target is.")] = None,
    observed_at: Annotated[str | None, option("P", "Where the observed document is.")] = None,
    target_key: Annotated[
        str | None, option("P", "Where an observed record names its golden target.")
    ] = None,
    latest_by: Annotated[
        str | None, option("P", "Of one id's records, take the greatest at P.")
    ] = None,
    not_before: Annotated[
        str | None, option("VALUE", "Reject a latest record that is older, as with -36h.")
    ] = None,
    label: Labels = None,
    inventory: Annotated[
        str | None, option("FILE", "A list of the fleet, with labels: CSV, Parquet or JSONL.")
    ] = None,
    inventory_id: Annotated[
        str | None, option("COLUMN", "Its column of ids, if not the first.")
    ] = None,
    only_deviations: Annotated[
        bool | None,
        typer.Option(
            "--only-deviations/--every-leaf",
            help="Leave out the leaves that are well in tolerance, or keep them as by default.",
            show_default=False,
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Publish nothing, and say which deviations would change."),
    ] = False,
    workers: Annotated[
        int | None, option("N", "Processes to use. Up to one a core if not given.")
    ] = None,
    scheduler: Annotated[str | None, option("ADDRESS", "Run on this Dask cluster.")] = None,
    metrics: Annotated[str | None, option("FILE", "Write Prometheus gauges to this file.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary as one line on stdout.")
    ] = False,
) -> None:
    """Compare a fleet, and publish its report.

    P is a JSON Pointer into a record, such as /device/id.

    \b
    Examples:
      twindiff run fleet.jsonl --rules rules.yaml --out report
      twindiff run --target desired.parquet --observed 'telemetry/*.jsonl.gz' --out report
      twindiff run devices.txt --preset azure-twin --label site=/tags/site --out report
      twindiff run --job fleet.yaml --rules rules.yaml --rules draft.yaml --dry-run
    """
    become_a_worker()
    from pipeline.job.run import run as run_job
    from pipeline.job.settings import job_of

    flags: dict[str, Any] = {
        "inputs": inputs or None,
        "target": target,
        "observed": observed,
        "out": out,
        "name": name,
        "rules": rules,
        "run_date": None if run_date is None else parse_date(run_date),
        "preset": preset,
        "format": format_,
        "id_from_path": id_from_path or None,
        "id_at": id_at,
        "target_id_at": target_id_at,
        "target_at": target_at,
        "observed_at": observed_at,
        "target_key": target_key,
        "latest_by": latest_by,
        "not_before": not_before,
        "labels": parse_labels(label, "POINTER"),
        "inventory": inventory,
        "inventory_id": inventory_id,
        "only_deviations": only_deviations,
        "dry_run": dry_run or None,
        "workers": workers,
        "scheduler": scheduler,
        "metrics": metrics,
        "json": as_json or None,
    }
    flags = {key: value for key, value in flags.items() if value is not None}
    if job is not None:
        from pipeline.job.job_file import with_job_file

        flags = with_job_file(job, flags)
    with showing_progress() as progress:
        summary = run_job(job_of(flags), progress=progress)
    say_summary(summary)
    if isinstance(summary, DryRunSummary):
        say_changes(summary)
    else:
        _say_next_steps(summary, Location.of(flags["out"]), has_rules=bool(flags.get("rules")))
    if flags.get("json"):
        print(to_json(summary))


def _say_next_steps(summary: Summary, report: Location, *, has_rules: bool) -> None:
    folder = shlex.quote(report.shown)
    if summary.rejects:
        rejects = f"FROM rejects WHERE run_date = '{summary.run_date}'"
        say(f'For the rejects: twindiff query {folder} "{rejects}"')
    if not has_rules and 2 * (summary.nonconforming - summary.silent) > summary.documents:
        command = f"twindiff suggest {folder}"
        say(f"Most documents fail, and there are no rules yet. For a draft: {command}")
