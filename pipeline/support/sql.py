"""Reads the files of `sql/`, quotes text for SQL, and opens a DuckDB for scratch work."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from pipeline.support.errors import TransientError
from pipeline.support.storage import Location

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection


@cache
def sql_file(name: str) -> str:
    return (resources.files("pipeline") / "sql" / f"{name}.sql").read_text("utf-8")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def list_literal(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


_SCRATCH_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "memory_limit": "384MB",
    "threads": 2,
    "preserve_insertion_order": False,
}


@contextmanager
def scratch_db(scratch: Location) -> Iterator["DuckDBPyConnection"]:
    """Opens a DuckDB that spills to disk, for work on a whole run that may not fit in memory."""
    # Imported here, as most runs and all workers do without DuckDB.
    import duckdb

    with tempfile.TemporaryDirectory(dir=scratch.path if scratch.is_local else None) as spill:
        try:
            with duckdb.connect(config=_SCRATCH_SETTINGS | {"temp_directory": spill}) as db:
                db.execute("SET enable_progress_bar = false")
                yield db
        except duckdb.Error as error:
            raise TransientError(f"working in {scratch} failed: {error}") from None


def load_tables(db: "DuckDBPyConnection", name: str, tables: Iterable["pa.Table"]) -> None:
    """Copies tables of one schema into a new table, one at a time. There must be at least one."""
    for number, table in enumerate(tables):
        relation = db.from_arrow(table.__arrow_c_stream__())
        if number:
            relation.insert_into(name)
        else:
            relation.create(name)
