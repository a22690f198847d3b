"""What every file format hands on."""

from typing import NamedTuple

import pyarrow as pa

from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.records.raw import Members

TOO_LARGE = RecordError("too_large", f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB")


class Chunk(NamedTuple):
    """Some consecutive lines or rows of a file."""

    length: int
    """How many, blank ones included."""
    size: int
    """The bytes that its entries keep in memory."""
    entries: list[tuple[int, Members | RecordError]]
    """Those that are not blank, each with its number in the chunk, from 1."""
    structs: tuple[pa.Array, pa.Array] | None = None
    """The two sides of every entry, where they stay in Arrow. The entries then hold `{}`."""
