"""Runs an analyst's SQL, and hands on its rows as they come."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import duckdb

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.storage import Location
from pipeline.report.views import connect

_ROWS_AT_ONCE = 2048


class Result(NamedTuple):
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]


@contextmanager
def query(report: Location, sql: str) -> Iterator[Result]:
    """Of several statements, the last one's result."""
    try:
        with connect(report) as db:
            if not db.extract_statements(sql):
                raise UsageError("the SQL holds no statement")
            db.execute(sql)
            batches = iter(lambda: db.fetchmany(_ROWS_AT_ONCE), [])
            columns = [column[0] for column in db.description or ()]
            yield Result(columns, (row for batch in batches for row in batch))
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise TransientError(str(error)) from None
    except duckdb.Error as error:
        raise UsageError(str(error)) from None
