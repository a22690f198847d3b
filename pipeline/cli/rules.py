"""The commands that help to write rules."""

import json
from typing import Annotated

import typer

from pipeline.cli.arguments import (
    Report,
    RunDate,
    Where,
    option,
    parse_date,
    parse_date_or_latest,
    parse_labels,
    parse_where,
)
from pipeline.cli.terminal import say, warn, warn_all
from pipeline.read.layout import PresetName
from pipeline.support.formatting import escape_controls, format_count
from pipeline.support.storage import Location


def suggest(report: Report, run_date: RunDate = "latest") -> None:
    """Print a draft of rules against one date's noise. The date before shows what moves.

    \b
    Example:
      twindiff suggest report > draft.yaml
    """
    from pipeline.advise.suggest.draft import suggest as draft_rules

    draft = draft_rules(Location.of(report), parse_date_or_latest(run_date))
    warn_all(draft.warnings)
    print(draft.text)


def accept(
    report: Report,
    problems: Annotated[
        list[str], typer.Argument(metavar="PROBLEM_ID", help="As twindiff problems lists them.")
    ],
    reason: Annotated[str, option("TEXT", "Why they are fine. The report shows it.")],
    until: Annotated[
        str | None, option("YYYY-MM-DD", "Their last date. A secret needs one.")
    ] = None,
    to: Annotated[
        str | None, option("FILE", "Write this YAML file, or add to one that accept wrote.")
    ] = None,
    run_date: RunDate = "latest",
    where: Where = None,
) -> None:
    """Print waivers that accept problems as they stand. Any other value will deviate again.

    \b
    Example:
      twindiff accept report P260305-f219 --reason 'replaced under warranty' --to accepted.yaml
    """
    from pipeline.advise.accept import accept as accept_problems

    file = None if to is None else Location.of(to)
    accepted = accept_problems(
        Location.of(report),
        problems,
        reason=reason,
        until=None if until is None else parse_date(until, "--until"),
        to=file,
        run_date=parse_date_or_latest(run_date),
        where=parse_where(where),
        warn=warn,
    )
    if file is None:
        print(accepted.text, end="")
    say(
        f"Accepted {format_count(accepted.deviations, 'deviation')} on"
        f" {format_count(accepted.devices, 'device')}. The next run closes them, if"
        f" {file or 'this file'} is among its rules."
    )


def explain(
    rules: Annotated[str, typer.Argument(metavar="RULES", help="A rules file.")],
    path: Annotated[str, typer.Argument(metavar="PATH", help="A path, as the report shows it.")],
    label: Annotated[
        list[str] | None, option("NAME=VALUE", "A label of the document. Repeatable.")
    ] = None,
    more: Annotated[
        list[str] | None, option("FILE", "Rules to lay over RULES. Repeatable.", "--rules")
    ] = None,
) -> None:
    """Say which rule a path gets, and which others matched and lost.

    \b
    Example:
      twindiff explain rules.yaml /pump/pressure_bar --label model=PX-200
    """
    from pipeline.advise.explain import explain as explain_path

    for heading, text in explain_path([rules, *(more or ())], path, parse_labels(label, "VALUE")):
        print(f"{heading:11}{escape_controls(text)}")


def preset(
    name: Annotated[PresetName, typer.Argument(metavar="NAME", help="As for run --preset.")],
) -> None:
    """Print the rules file of a preset, over which your own rules are laid.

    \b
    Example:
      twindiff preset kubernetes
    """
    from pipeline.read.records.presets import rules_file

    print(rules_file(name).read_text(encoding="utf-8"), end="")


def schema(
    job: Annotated[bool, typer.Option("--job", help="Print that of job files instead.")] = False,
) -> None:
    """Print the JSON Schema of rules files, for editors.

    \b
    Examples:
      twindiff schema > rules.schema.json
      twindiff schema --job > job.schema.json
    """
    from pipeline.job.job_file import job_file_model
    from pipeline.job.settings import RUN_OPTIONS
    from pipeline.rules.options import Rules

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    model = job_file_model(RUN_OPTIONS) if job else Rules
    print(json.dumps(dialect | model.model_json_schema(), indent=2))
