"""SQL as text: the files of `sql/`, and text quoted so that it stays text."""

from collections.abc import Iterable
from functools import cache
from importlib import resources


@cache
def sql_file(name: str) -> str:
    return (resources.files("pipeline") / "sql" / f"{name}.sql").read_text("utf-8")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def list_literal(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
