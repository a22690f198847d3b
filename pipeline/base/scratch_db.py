"""DuckDB and Arrow files for the steps that span a whole run, and so may not fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.base.errors import TransientError
from pipeline.base.storage import Location

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "memory_limit": "384MB",
    "threads": 2,
    "preserve_insertion_order": False,
}


@contextmanager
def scratch_db(scratch: Location) -> Iterator["DuckDBPyConnection"]:
    # Most runs, and all workers, do without it.
    import duckdb

    with tempfile.TemporaryDirectory(dir=scratch.path if scratch.is_local else None) as spill:
        try:
            with duckdb.connect(config=_SETTINGS | {"temp_directory": spill}) as db:
                db.execute("SET enable_progress_bar = false")
                yield db
        except duckdb.Error as error:
            raise TransientError(f"working in {scratch} failed: {error}") from None


def load(db: "DuckDBPyConnection", name: str, tables: Iterable[pa.Table]) -> None:
    """Copies tables of one schema into a new table, one at a time. There must be at least one."""
    for number, table in enumerate(tables):
        relation = db.from_arrow(table.__arrow_c_stream__())
        if number:
            relation.insert_into(name)
        else:
            relation.create(name)


def write_batches(location: Location, batches: Iterator[pa.RecordBatch]) -> None:
    """With no batches, there is no file."""
    if (first := next(batches, None)) is not None:
        with location.create() as stream, pa.ipc.new_stream(stream, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)


def read_batches(location: Location) -> Iterator[pa.RecordBatch]:
    with location.open() as stream:
        yield from pa.ipc.open_stream(stream)
