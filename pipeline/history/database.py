"""Writes names, paths and dated scans as SQL."""

import re
from collections.abc import Iterable, Mapping

from pipeline.base.storage import Location

Columns = Mapping[str, str]
"""Names with their types in DuckDB."""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def can_glob(folder: Location) -> bool:
    """DuckDB's globs cannot pass through a folder with a backslash in its name."""
    return folder.is_local and "\\" not in folder.path


def address(location: Location) -> str:
    """Returns the path or URL as DuckDB takes it, which reads brackets and stars as a glob."""
    if can_glob(location):
        return re.sub(r"[*?\[]", r"[\g<0>]", location.path)
    return location.path if location.is_local else location.fs.unstrip_protocol(location.path)


def file_literal(file: Location) -> str:
    return literal(address(file))


def list_literal(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def no_rows(columns: Columns) -> str:
    nulls = ", ".join(f"NULL::{type_} AS {identifier(name)}" for name, type_ in columns.items())
    return f"SELECT NULL::DATE AS run_date, {nulls} WHERE false"


def dated_scan(report: Location, reader: str, *arguments: str) -> str:
    """Returns a query that calls a reader, with `run_date` from the name of each file's folder."""
    call = f"{reader}({', '.join(arguments)}"
    if "=" not in report.path:
        options = "hive_partitioning = true, hive_types = {run_date: DATE}"
        return f"SELECT run_date, * EXCLUDE (run_date) FROM {call}, {options})"
    # DuckDB would take a `key=value` folder above the report for a column, even over one of ours.
    run_date = "regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS run_date"
    options = "hive_partitioning = false, filename = true"
    return f"SELECT {run_date}, * EXCLUDE (filename) FROM {call}, {options})"
