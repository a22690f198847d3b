"""The commands that compare documents, `run`, `diff` and `serve`, and `init` to draft a job."""

import logging
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature
from itertools import starmap
from typing import Annotated, Any, Literal

import typer

from pipeline.cli.arguments import AsJson, Labels, RulesFiles, option, parse_date, parse_labels
from pipeline.cli.stopping import Stopped
from pipeline.cli.terminal import (
    Exit,
    print_table,
    say,
    say_dry_run_changes,
    say_summary,
    show_progress,
    warn_all,
)
from pipeline.job.settings import RUN_OPTIONS, build_job
from pipeline.job.summary import DryRunSummary, Summary
from pipeline.read.layout import Layout
from pipeline.read.options import Option, OptionKind
from pipeline.report.format import folder_dates, today
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location
from pipeline.support.workers import become_a_worker, max_worker_count
from pipeline.syntax.json_text import to_json

_MAX_POLARS_THREADS = 4
_FLAG_TYPES: dict[OptionKind, Any] = {
    OptionKind.POINTERS: list[str],
    OptionKind.PATHS: list[str],
    OptionKind.LABELS: list[str],
    OptionKind.NAMES: list[str],
    OptionKind.SWITCH: bool,
    OptionKind.COUNT: int,
}
"""The Python type of each kind of option. Kinds that are not listed are strings."""
_JOB_OPTION = Option(
    OptionKind.PATH, "FILE", "Take these flags from a file. A flag beats the file."
)


def init(
    export: Annotated[
        str,
        typer.Argument(metavar="EXPORT", help="What the devices report: a file, folder or URL."),
    ],
    targets: Annotated[
        str | None,
        typer.Argument(metavar="[TARGETS]", help="What they should be, if you have that."),
    ] = None,
) -> None:
    """Print a job file that fits an export, with a comment on each choice.

    \b
    Example:
      twindiff init export.json > job.yaml
      twindiff run --job job.yaml
    """
    from pipeline.advise.init.draft import draft_job

    print(draft_job(export, targets))


def _add_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a parameter for each option of `run`, as Typer reads the signature."""

    def parameter(name: str, option: Option) -> Parameter:
        type_: Any = _FLAG_TYPES.get(option.kind, str)
        if option.choices and not option.metavar:
            type_ = Literal[option.choices]
        if flag := option.flag(name):
            repeats = " Repeatable." if type_ == list[str] else ""
            info = typer.Option(
                flag, metavar=option.metavar, help=option.help + repeats, show_default=False
            )
        else:
            info = typer.Argument(metavar=option.metavar, help=option.help)
        annotation = Annotated[type_ | None, info]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    parameters = list(starmap(parameter, ({"job": _JOB_OPTION} | RUN_OPTIONS).items()))
    vars(command)["__signature__"] = Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_add_run_flags
def run(job: str | None, **given: Any) -> None:
    """Compare a fleet, and publish its report.

    P is a JSON Pointer into a record, such as /device/id.

    \b
    Examples:
      twindiff run fleet.jsonl --rules rules.yaml --out report
      twindiff run --target desired.parquet --observed 'telemetry/*.jsonl.gz' --out report
      twindiff run --observed export.jsonl --label model=/model --peers-by model --out report
      twindiff run --observed export.jsonl --layer base.yaml --layer 'host/{id}.yaml' --out report
      twindiff run devices.txt --preset azure-twin --label site=/tags/site --out report
      twindiff run --job fleet.yaml --rules rules.yaml --rules draft.yaml --dry-run
    """
    # This process gets several threads, as it later computes the history's step alone.
    become_a_worker(min(max_worker_count(), _MAX_POLARS_THREADS))
    from pipeline.job.run import run as run_job

    flags = {name: value for name, value in given.items() if value not in (None, [])}
    if "run_date" in flags:
        flags["run_date"] = parse_date(flags["run_date"])
    flags["labels"] = parse_labels(flags.get("labels"), "POINTER")
    if job is not None:
        from pipeline.job.job_file import read_job_file

        flags = read_job_file(job, RUN_OPTIONS, flags)
    with show_progress() as progress:
        summary = run_job(build_job(flags), progress=progress)
    say_summary(summary)
    if isinstance(summary, DryRunSummary):
        say_dry_run_changes(summary)
    else:
        _say_next_steps(summary, Location.of(flags["out"]), has_rules=bool(flags.get("rules")))
    if flags.get("json"):
        print(to_json(summary))


def _say_next_steps(summary: Summary, report: Location, *, has_rules: bool) -> None:
    folder = shlex.quote(report.shown)
    if summary.rejects:
        rejects = f"FROM rejects WHERE run_date = '{summary.run_date}'"
        say(f'For the rejects: twindiff query {folder} "{rejects}"')
    newest = max(folder_dates(report), default=summary.run_date)
    date_flag = "" if newest == summary.run_date else f" --run-date {summary.run_date}"
    if newest > summary.run_date:
        say(f"The report has a later date, {newest}. To read this one, add{date_flag}")
    if not has_rules and 2 * summary.drifting > summary.documents:
        command = f"twindiff suggest {folder}{date_flag}"
        say(f"Most devices drift, and there are no rules yet. For a draft: {command}")


_OPTIONAL_COLUMNS = {"expected": None, "severity": "major", "waiver": None}
"""The columns that `diff` prints only if some row differs from the usual value given here."""


def diff(
    files: Annotated[
        list[str], typer.Argument(metavar="REQUEST | TARGET OBSERVED", help="JSON or YAML files.")
    ],
    rules: RulesFiles = None,
    label: Labels = None,
    run_date: Annotated[
        str | None, option("YYYY-MM-DD", "For waivers and offsets. Today in UTC if not given.")
    ] = None,
    yaml: Annotated[str | None, option("1.1|1.2", "The version of YAML in which they are.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare one pair. Exits with 3 unless it was judged and conforms.

    \b
    Examples:
      twindiff diff request.json
      twindiff diff desired.json reported.json --rules rules.yaml
    """
    if len(files) > 2:
        raise UsageError("diff takes one request, or a target and an observed document")
    from pipeline.job.diff import diff as compare_files

    day = today() if run_date is None else parse_date(run_date)
    layout = Layout(labels=parse_labels(label, "POINTER"), yaml=yaml)
    pair = compare_files(list(map(Location.of, files)), rules, layout, day)
    warn_all(pair.warnings)
    if as_json:
        why = {"not_judged": pair.not_judged} if pair.not_judged else {}
        answer = {"conforms": pair.conforms, **why, "counts": pair.counts, "leaves": pair.leaves}
        print(to_json(answer))
    else:
        columns = ["path", "status", "target", "observed", "delta", "allowed", "unit"]
        optional = [
            name
            for name, usual in _OPTIONAL_COLUMNS.items()
            if any(leaf[name] not in (None, usual) for leaf in pair.leaves)
        ]
        rows = (_table_row(leaf) + [leaf[name] for name in optional] for leaf in pair.leaves)
        print_table(columns + optional, rows)
        counts = ", ".join(f"{count} {status}" for status, count in pair.counts.items() if count)
        verdict = f"{'Conforms' if pair.conforms else 'Does not conform'}: {counts or 'no leaves'}"
        print(f"\nNot judged: {pair.not_judged}" if pair.not_judged else f"\n{verdict}")
    raise typer.Exit(Exit.DONE if pair.conforms else Exit.DOES_NOT_CONFORM)


def _table_row(leaf: dict[str, Any]) -> list[object]:
    def side(name: str) -> object:
        type_, value = leaf[f"{name}_type"], leaf[f"{name}_value"]
        if type_ == "string":
            return f'"{value}"'
        return f"({type_})" if type_ and value is None else value

    numbers = (
        None if leaf[name] is None else float(f"{leaf[name]:.12g}") for name in ("delta", "allowed")
    )
    return [leaf["path"], leaf["status"], side("target"), side("observed"), *numbers, leaf["unit"]]


_PRICE, _NETWORK, _TIMEOUT_SECONDS = "0.003", "eip155:8453", 30


def serve(
    host: Annotated[str, typer.Option(metavar="H", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8000,
    rules: RulesFiles = None,
    label: Labels = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="How many pairs are compared at once.")
    ] = 2,
    pay_to: Annotated[
        str | None, option("ADDRESS", "Sell each answer by x402, for this wallet.")
    ] = None,
    facilitator: Annotated[
        str | None, option("URL", "The x402 service that checks and settles payments.")
    ] = None,
    price: Annotated[str | None, option("USDC", f"Of one answer. {_PRICE} if not given.")] = None,
    network: Annotated[str | None, option("CHAIN", f"{_NETWORK}, Base, if not given.")] = None,
    facilitator_auth: Annotated[
        str | None, option("MODULE:FUNCTION", "Gives the headers for each call to the facilitator.")
    ] = None,
    facilitator_timeout: Annotated[
        int | None,
        typer.Option(metavar="SECONDS", min=1, max=300, help=f"{_TIMEOUT_SECONDS} if not given."),
    ] = None,
) -> None:
    """Answer single pairs at POST /v1/twin-diff, for free or for a payment.

    TWINDIFF_FACILITATOR_TOKEN is sent to the facilitator as a bearer token.

    \b
    Examples:
      twindiff serve --rules rules.yaml
      twindiff serve --pay-to "$WALLET" --facilitator "$FACILITATOR" --facilitator-auth auth:headers
    """
    try:
        from pipeline.serve.payment import Offer
        from pipeline.serve.server import serve as serve_pairs
    except ImportError:
        raise UsageError("serve needs its extra: pip install 'twindiff[serve]'") from None

    offer = None
    if pay_to is not None and facilitator is not None:
        offer = Offer(
            pay_to,
            facilitator,
            _PRICE if price is None else price.removeprefix("$"),
            _NETWORK if network is None else network,
            facilitator_timeout or _TIMEOUT_SECONDS,
            facilitator_auth,
            os.environ.get("TWINDIFF_FACILITATOR_TOKEN", "").strip(),
        )
    elif {pay_to, facilitator, price, network, facilitator_auth, facilitator_timeout} != {None}:
        raise UsageError("to sell answers, give both --pay-to and --facilitator")
    terms = f"for {offer.price} USDC on {offer.network}" if offer else "for free"
    layout = Layout(labels=parse_labels(label, "POINTER"))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # A signal is the usual end of a server, and no failure.
    with suppress(Stopped):
        serve_pairs(
            (host, port), rules, layout, workers, offer, lambda url: say(f"Serving {url} {terms}")
        )
