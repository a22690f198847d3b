"""Cuts the input into work of even size: slices of large files, and bundles of small ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.storage import redact
from pipeline.read.files.finding import InputFile

_READERS_OF_A_ROW_GROUP = 4
"""Each has to decode all the rows before its own, so more would gain little."""


@dataclass(frozen=True)
class Slice:
    """The lines that start in a range of bytes, or a range of Parquet rows. None is the end."""

    file: InputFile
    start: int = 0
    stop: int | None = None


def cut(files: Sequence[InputFile], weight: int, workers: int) -> Iterator[list[Slice]]:
    bundle: list[Slice] = []
    gathered = 0
    for file in files:
        if bundle and gathered + file.weight > weight:
            yield bundle
            bundle, gathered = [], 0
        starts = _starts(file, -(-file.weight // weight), workers)
        if len(starts) > 1:
            for start, stop in pairwise([*starts, None]):
                yield [Slice(file, start or 0, stop)]
        else:
            bundle.append(Slice(file))
            gathered += file.weight
    if bundle:
        yield bundle


@contextmanager
def reading(file: InputFile) -> Iterator[None]:
    """A file that is unreadable or cut short may be an export that is not finished yet."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise UsageError(f"cannot read {file.location}: {error}{_widest_columns(file)}") from None
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise TransientError(redact(f"cannot read {file.location}: {cause}")) from None


def row_group_starts(metadata: pq.FileMetaData) -> list[int]:
    """And last, the number of rows."""
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return [0, *accumulate(sizes)]


def _widest_columns(file: InputFile) -> str:
    """Polars writes 128-bit integers, for which Arrow refuses the whole file."""
    if file.format != "parquet":
        return ""
    with file.location.open() as stream:
        columns = pl.read_parquet_schema(stream).items()
    wide = (f"{name!r} of type {type_}" for name, type_ in columns if "Int128" in str(type_))
    return "".join(f"; cast the column {column} to a decimal" for column in wide)


def _starts(file: InputFile, count: int, workers: int) -> list[int]:
    if count == 1 or file.codec or file.format == "json":
        return [0]
    if file.format == "lines":
        return _evenly(file.size, count)
    with reading(file), file.location.open(read_ahead=False) as stream:
        *starts, rows = row_group_starts(pq.read_metadata(stream))
    readers = min(count, workers, _READERS_OF_A_ROW_GROUP)
    if len(starts) < readers:
        return _evenly(rows, readers)
    return [starts[group] for group in _evenly(len(starts), count)]


def _evenly(length: int, count: int) -> list[int]:
    return sorted({length * number // count for number in range(count)})
