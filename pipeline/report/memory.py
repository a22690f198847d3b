"""Holds a reader's DuckDB to a limit, beyond which it spills to disk."""

import os

import duckdb

from pipeline.base.errors import TransientError, UsageError

SETTING = "TWINDIFF_MEMORY"
DEFAULT_MEMORY = "1280MiB"
"""DuckDB does not count all that it holds, and with this a command stays under 2 GiB."""

_BYTES_A_THREAD = 256 << 20


def limit_memory(db: duckdb.DuckDBPyConnection, default: str | None) -> None:
    limit = os.environ.get(SETTING) or default
    if limit is None:
        return
    try:
        ((size, threads),) = db.execute(
            "SELECT parse_formatted_bytes(?), current_setting('threads')", [limit]
        ).fetchall()
    except duckdb.Error:
        raise UsageError(f"{SETTING} takes a size such as 4GB or 512MiB, not {limit!r}") from None
    # Each thread needs some memory that it cannot spill.
    threads = max(min(threads, size // _BYTES_A_THREAD), 1)
    db.execute(f"SET threads = {threads}; SET memory_limit = '{size}B'")


def out_of_memory(error: duckdb.OutOfMemoryException) -> TransientError:
    cause = str(error).partition("\n")[0]
    return TransientError(f"{cause}; set {SETTING} higher, as to 8GB, or make room in TMPDIR")
