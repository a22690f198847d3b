"""Arguments that several commands share, and how they are parsed."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, Literal

import typer

from pipeline.support.errors import UsageError


def option(metavar: str, help_: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_, show_default=False)


Report = Annotated[str, typer.Argument(metavar="DIR", help="The report: a folder or a URL.")]
RulesFiles = Annotated[
    list[str] | None, option("FILE", "Rules in JSON, YAML or TOML. Repeatable.", "--rules")
]
RunDate = Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="The date to read.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="NAME=VALUE", help="Only the devices with this label. Repeatable."
    ),
]
TableFormat = Annotated[
    Literal["table", "csv", "json"], typer.Option("--format", help="How to print.")
]
Top = Annotated[int, typer.Option(metavar="N", min=0, max=10**6, help="How many problems to give.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Labels = Annotated[
    list[str] | None, option("NAME=P", "Keep the value at P as a label. Repeatable.", "--label")
]


def parse_date(text: str, flag: str = "--run-date") -> date:
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        with suppress(ValueError):
            return date.fromisoformat(text)
    raise UsageError(f"{flag} takes a date as YYYY-MM-DD, not {text!r}")


def parse_date_or_latest(text: str) -> date | None:
    return None if text == "latest" else parse_date(text)


def parse_where(given: Sequence[str] | None) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for text in given or ():
        name, has_sign, value = text.partition("=")
        if not (name and has_sign):
            raise UsageError(f"--where takes NAME=VALUE, not {text!r}")
        where.setdefault(name, []).append(value)
    return where


def parse_labels(given: Sequence[str] | None, value_metavar: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in given or ():
        name, has_sign, value = text.partition("=")
        if not (name and has_sign):
            raise UsageError(f"--label takes NAME={value_metavar}, not {text!r}")
        if labels.setdefault(name, value) != value:
            raise UsageError(f"--label {name} is given twice")
    return labels
