"""Opens the inputs that are not files: standard input, Delta tables and Python objects."""

import os
import re
import shutil
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.columns import TEXT
from pipeline.read.files.formats import DEFAULT_FORMAT
from pipeline.read.files.streams import Stream
from pipeline.read.files.units import Format, InputFile
from pipeline.read.options import ArrowStream
from pipeline.support.errors import TransientError, UsageError, format_error_type
from pipeline.support.storage import Location, redact

if TYPE_CHECKING:
    from deltalake import DeltaTable

_LOST_BY_DUCKDB = re.compile(r"\b(JSON|UHUGEINT|BIGNUM|BIT|TIME WITH TIME ZONE)(?=[,)\[]|$)")
_DELTA_LOG = "_delta_log"
_MISREAD_BY_DELTALAKE = re.compile(r"%[0-9A-Fa-f]{2}|\\")
_UNSUPPORTED = re.compile(
    r"\w+ error: (?:Transaction failed: )?(Unsupported.*(?i:feature|version).*)"
)
"""Only the message sets a missing feature apart from an outage: both are a plain `DeltaError`."""


def open_standard_input(format_: Format | None) -> InputFile:
    """Returns standard input as a file, which cannot be read until it is saved to scratch space."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("the input - is standard input, and nothing is piped into it")
    file = _virtual_file(Location("stdin", "standard input"), "stdin", format_ or DEFAULT_FORMAT)
    return replace(file, is_format_assumed=format_ is None, is_piped=True)


def copy_standard_input(piped: InputFile, copy: Location) -> InputFile:
    """Copies standard input to a file, which can have any format and be read by all workers."""
    with copy.create() as stream:
        shutil.copyfileobj(sys.stdin.buffer, stream)
        size = stream.tell()
    return replace(piped, location=replace(copy, shown=piped.location.shown), size=size)


def require_rows(rows: object) -> None:
    if not isinstance(rows, ArrowStream):
        raise UsageError(
            f"a {type(rows).__name__} cannot be read; give a table that has __arrow_c_stream__,"
            " such as a pandas or Polars DataFrame, an Arrow table or a DuckDB relation"
        )


def open_python_object(rows: ArrowStream, number: int = 1) -> InputFile:
    """Wraps a table in memory. `number`, its position among the inputs, keeps ids apart."""
    require_rows(rows)
    name = "frame" if number == 1 else f"frame-{number}"
    stream = Stream(lambda: rows, partial(_fix_field, _native_types(rows)))
    return _virtual_file(Location(name, f"the {type(rows).__name__}"), name, stream)


def _native_types(rows: Any) -> dict[str, str]:
    """Returns the columns' Polars or DuckDB types, which say more than their Arrow types."""
    if isinstance(rows, pl.DataFrame):
        return {name: str(type_) for name, type_ in rows.schema.items()}
    if type(rows).__name__ == "DuckDBPyRelation":
        return dict(zip(rows.columns, map(str, rows.types), strict=True))
    return {}


def _fix_field(native_types: dict[str, str], field: pa.Field) -> pa.Field:
    """Restores a column's JSON type, or refuses a column that is damaged on its way to Arrow.

    Polars hands over the addresses of objects. DuckDB drops a time's zone, and the type of JSON.
    """
    type_ = native_types.get(field.name, "")
    if type_ == "Object":
        raise UsageError(f"the column {field.name!r} holds Python objects; give them as text")
    if not _LOST_BY_DUCKDB.search(type_) or "extension<" in str(field.type):
        return field
    if type_ == "JSON":
        return field.with_type(pa.json_(TEXT))
    raise UsageError(
        f"DuckDB hands the column {field.name!r} of type {type_} over with loss; cast it to JSON or"
        " to text, or first SET arrow_lossless_conversion = true"
    )


def open_delta_table(folder: Location) -> InputFile | None:
    """Opens a Delta table at its current version, safe from later writes. None if no table."""
    if not (folder.is_dir() and (folder / _DELTA_LOG).is_dir()):
        return None
    try:
        from deltalake import exceptions
    except ImportError:
        return None
    failure = f"cannot read the Delta table {folder}"
    try:
        table = _load_delta_table(folder)
        files = pa.table(table.get_add_actions())
        # This reads no row yet, but fails on the features that only a scan does not support.
        table.scan()
    except exceptions.TableNotFoundError:
        return None
    except (exceptions.DeltaError, OSError) as error:
        if unsupported := _UNSUPPORTED.fullmatch(str(error)):
            advice = "export its rows to Parquet with the engine that wrote it"
            raise UsageError(f"{failure} (deltalake says: {unsupported[1]}); {advice}") from error
        error_type = (
            UsageError if isinstance(error, exceptions.DeltaProtocolError) else TransientError
        )
        # deltalake's message about a damaged log quotes the log, which holds values.
        cause = (
            error
            if error_type is UsageError or isinstance(error, OSError)
            else format_error_type(error)
        )
        raise error_type(redact(f"{failure}: {cause}")) from error
    file = _virtual_file(folder, folder.shown.rstrip("/").rpartition("/")[2], Stream(table.scan))
    size = pc.sum(files["size_bytes"], min_count=0).as_py()
    return replace(file, size=size, version=table.version())


def _load_delta_table(folder: Location) -> "DeltaTable":
    """Opens a table even if deltalake misreads its path, as it takes `my%20twins` for `my twins`.

    No escaping or link avoids that. So such a table is opened in a folder with a plain name, which
    links to each of the table's entries.
    """
    from deltalake import DeltaTable

    is_misread = _MISREAD_BY_DELTALAKE.search(folder.real_path())
    if folder.url and is_misread:
        raise UsageError(
            f"deltalake misreads the {is_misread[0]} in {folder}; copy the table to another prefix"
        )
    if folder.url:
        # fsspec takes an endpoint with no TLS as it is given, and deltalake has to be told.
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        options = {"allow_http": "true"} if is_plain else None
        return DeltaTable(quote(folder.url, safe=":/="), storage_options=options)
    if not is_misread:
        return DeltaTable(folder.path)
    with ExitStack() as stack:
        links = Path(stack.enter_context(TemporaryDirectory(prefix="twindiff-")))
        (links / _DELTA_LOG).symlink_to(Path(folder.path, _DELTA_LOG))
        table = DeltaTable(links)
        # The data files are linked after the log is read, so that none of this version is missed.
        for name in set(os.listdir(folder.path)) - {_DELTA_LOG}:
            (links / name).symlink_to(Path(folder.path, name))
        weakref.finalize(table, stack.pop_all().close)
    return table


def _virtual_file(location: Location, name: str, format_: Format) -> InputFile:
    return InputFile(location, name, 0, None, name, format_, False, None, ())
