"""The commands that help to write rules."""

import json
from typing import Annotated

import typer

from pipeline.base.escaping import visible
from pipeline.base.storage import Location
from pipeline.cli.arguments import Report, RunDate, option, parse_date_or_latest, parse_labels
from pipeline.cli.terminal import warn_of_all


def suggest(report: Report, run_date: RunDate = "latest") -> None:
    """Print a draft of rules against one date's noise. The date before shows what moves.

    \b
    Example:
      twindiff suggest report > draft.yaml
    """
    from pipeline.suggest.draft import suggest as draft_rules

    draft = draft_rules(Location.of(report), parse_date_or_latest(run_date))
    warn_of_all(draft.warnings)
    print(draft.text)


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
    from pipeline.rules.explain import explain as explain_path

    for heading, text in explain_path([rules, *(more or ())], path, parse_labels(label, "VALUE")):
        print(f"{heading:11}{visible(text)}")


def schema(
    job: Annotated[bool, typer.Option("--job", help="Print that of job files instead.")] = False,
) -> None:
    """Print the JSON Schema of rules files, for editors.

    \b
    Examples:
      twindiff schema > rules.schema.json
      twindiff schema --job > job.schema.json
    """
    from pipeline.job.job_file import JobFile
    from pipeline.rules.options import Rules

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | (JobFile if job else Rules).model_json_schema(), indent=2))
