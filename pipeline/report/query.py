"""Runs an analyst's SQL, and hands on its rows as they come."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import duckdb

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.storage import Location
from pipeline.history.snapshot import Snapshot
from pipeline.report.connection import connect, read_report

_ROWS_AT_ONCE = 2048


class Result(NamedTuple):
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]


@contextmanager
def query(report: Location, sql: str) -> Iterator[Result]:
    """Of several statements, the last one's result counts."""
    try:
        # Until the first rows are handed on, the query can start again.
        connection, result = read_report(report, lambda snapshot: _start(snapshot, sql))
        with connection:
            yield result
    except duckdb.IOException as error:
        raise TransientError(str(error)) from None
    except duckdb.Error as error:
        raise UsageError(str(error)) from None


def _start(snapshot: Snapshot, sql: str) -> tuple[ExitStack, Result]:
    with ExitStack() as stack:
        db = stack.enter_context(connect(snapshot))
        if not db.extract_statements(sql):
            raise UsageError("the SQL holds no statement")
        db.execute(sql)
        columns = [column[0] for column in db.description or ()]
        batches = iter(lambda: db.fetchmany(_ROWS_AT_ONCE), [])
        rows = chain(next(batches, []), chain.from_iterable(batches))
        return stack.pop_all(), Result(columns, rows)
