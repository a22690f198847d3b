"""The commands that compare: `run` and `diff`."""

from typing import Annotated, Any

import typer

from pipeline.base.errors import UsageError
from pipeline.base.report_format import today
from pipeline.base.storage import Location
from pipeline.cli.arguments import AsJson, RulesFiles, option, parse_date, parse_labels
from pipeline.cli.formats import print_table, to_json
from pipeline.cli.terminal import Exit, say_summary, showing_progress, warn
from pipeline.read.layout import Layout, PresetName
from pipeline.workers.process import become_a_worker

Labels = Annotated[
    list[str] | None, option("NAME=P", "Keep the value at P as a label. Repeatable.", "--label")
]

_POLICY_COLUMNS = {"expected": None, "severity": "major", "waiver": None}
"""`diff` shows each of these only if some row has another value than the usual one."""


def run(
    out: Annotated[str, option("DIR", "The report: a folder or a URL.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Files, folders, globs or URLs with pairs."),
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
        str | None, option("VALUE", "Reject a latest record that is older.")
    ] = None,
    label: Labels = None,
    only_deviations: Annotated[
        bool,
        typer.Option("--only-deviations", help="Leave out the leaves that are well in tolerance."),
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
    """
    become_a_worker()
    from pipeline.job.run import run as run_job
    from pipeline.job.settings import Job

    layout = Layout(
        id_at=id_at,
        target_id_at=target_id_at,
        target_at=target_at,
        observed_at=observed_at,
        target_key=target_key,
        latest_by=latest_by,
        not_before=not_before,
        labels=parse_labels(label, "POINTER"),
        preset=preset,
        format=format_,
    )
    job = Job(
        out=out,
        inputs=inputs or (),
        target=target or (),
        observed=observed or (),
        rules=rules,
        layout=layout,
        run_date=None if run_date is None else parse_date(run_date),
        only_deviations=only_deviations,
        workers=workers,
        scheduler=scheduler,
        metrics=metrics,
    )
    with showing_progress() as progress:
        summary = run_job(job, progress=progress)
    say_summary(summary)
    if as_json:
        print(to_json(summary))


def diff(
    files: Annotated[
        list[str], typer.Argument(metavar="REQUEST | TARGET OBSERVED", help="JSON files.")
    ],
    rules: RulesFiles = None,
    label: Labels = None,
    run_date: Annotated[
        str | None, option("YYYY-MM-DD", "For waivers and offsets. Today in UTC if not given.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare one pair. Exits with 3 if it does not conform.

    \b
    Examples:
      twindiff diff request.json
      twindiff diff desired.json reported.json --rules rules.yaml
    """
    if len(files) > 2:
        raise UsageError("diff takes one request, or a target and an observed document")
    from pipeline.job.diff import diff as compare_files

    day = today() if run_date is None else parse_date(run_date)
    found = compare_files(list(map(Location.of, files)), rules, parse_labels(label, "POINTER"), day)
    warn(found.warnings)
    if as_json:
        print(to_json({"conforms": found.conforms, "counts": found.counts, "leaves": found.leaves}))
    else:
        columns = ["path", "status", "target", "observed", "delta", "allowed", "unit"]
        more = [
            name
            for name, usual in _POLICY_COLUMNS.items()
            if any(leaf[name] not in (None, usual) for leaf in found.leaves)
        ]
        print_table(
            columns + more, (_row(leaf) + [leaf[one] for one in more] for leaf in found.leaves)
        )
        counts = ", ".join(f"{count} {status}" for status, count in found.counts.items() if count)
        print(f"\n{'Conforms' if found.conforms else 'Does not conform'}: {counts or 'no leaves'}")
    raise typer.Exit(Exit.DONE if found.conforms else Exit.DOES_NOT_CONFORM)


def _row(leaf: dict[str, Any]) -> list[object]:
    def side(name: str) -> object:
        type_, value = leaf[f"{name}_type"], leaf[f"{name}_value"]
        if type_ == "string":
            return f'"{value}"'
        return f"({type_})" if type_ and value is None else value

    figures = (
        None if leaf[name] is None else float(f"{leaf[name]:.12g}") for name in ("delta", "allowed")
    )
    return [leaf["path"], leaf["status"], side("target"), side("observed"), *figures, leaf["unit"]]
