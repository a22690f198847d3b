"""The units of reading: a file in some format, a slice of the file, and a chunk of its records.

A slice of a text file, plain or compressed, is read in blocks of bounded size.
"""

import io
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import BinaryIO, ClassVar, NamedTuple

import pyarrow as pa

from pipeline.read.layout import Envelope, Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.flat import CsvColumns
from pipeline.read.records.raw import Members, parse_record
from pipeline.support.errors import RecordError, TransientError
from pipeline.support.storage import Location, redact
from pipeline.syntax.values import MAX_RECORD_BYTES

BATCH_BYTES = 8 << 20
BATCH_RECORDS = 20_000
STRUCT_TO_JSON = 2
"""About how many bytes of JSON one byte of an Arrow struct stands for."""

TOO_LARGE = RecordError("too_large", f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB")
NOT_ONE_RECORD = RecordError("invalid_record", "the file holds no record, or more than one")
NO_RECORDS = RecordError("invalid_record", "the value has no array or object at --records-at")
ENDS_INSIDE_A_RECORD = "it ends inside a record; has the command before the pipe failed?"

_TYPICAL_COMPRESSION = 8
_FILE_OVERHEAD_BYTES = 2048
_BLOCK_BYTES = 1 << 18


class Format(ABC):
    """All that the rest of twindiff knows of an input format."""

    name: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]]
    is_text: ClassVar[bool] = True
    """Whether the format is text, which may be compressed whole. Others compress internally."""
    is_file: ClassVar[bool] = True
    needs_format_flag: ClassVar[bool] = False
    """Whether such files in a folder are read only under `--format`, as they are seldom records."""
    is_for_documents: ClassVar[bool] = False
    """Whether they are also read under `--id-from-path`, and under a preset with manifests."""
    has_envelopes: ClassVar[bool] = False
    """Whether `--records-at` applies to the format."""
    effort: ClassVar[int] = 1
    """How many times as slow to parse as JSONL the format is, for dividing the work into tasks."""

    def for_run(self, layout: Layout, tally: FeedTally) -> "Format":
        """Returns the format as the flags configure it, with a `tally` for what it notices."""
        return self

    def columns(self, file: "InputFile", wanted: WantedFields) -> CsvColumns | None:
        """Returns a file's columns if its cells have no types, as in CSV."""
        return None

    @abstractmethod
    def read(self, slice_: "Slice", wanted: WantedFields) -> Iterator["Chunk"]:
        """Raises `OSError` for a file that is cut short, and `UsageError` if no retry can help."""

    def read_whole(self, file: "InputFile", wanted: WantedFields) -> Members:
        """Returns the record of a file that has to hold just one, or raises a `RecordError`."""
        entries = (entry for chunk in self.read(Slice(file), wanted) for _, entry in chunk.entries)
        record, *more = list(islice(entries, 2)) or [NOT_ONE_RECORD]
        if more:
            raise NOT_ONE_RECORD.without_traceback()
        if isinstance(record, RecordError):
            raise record.without_traceback()
        return record

    def slice_starts(self, file: "InputFile", count: int, workers: int) -> list[int]:
        """Returns where up to `count` slices of even size start. By default a file is one."""
        return [0]


@dataclass(frozen=True)
class InputFile:
    location: Location
    name: str
    """The path below the INPUT, or the file's own name: the FILE of a FILE:NUMBER id."""
    size: int
    version: Hashable
    """Equal for as long as the file is neither changed nor replaced. A Delta table's number."""
    stem: str
    format: Format
    is_format_assumed: bool
    """Whether neither the file's name nor `--format` gives the format."""
    codec: str | None
    partitions: tuple[tuple[str, str], ...]
    """The `key=value` folders between the INPUT and the file."""
    doc_id: str | None = None
    """The id of the file's one record, if the path gives an id."""
    labels: tuple[tuple[str, str], ...] = ()
    """The labels that a template finds in the path."""
    envelope: Envelope | None = None
    is_piped: bool = False
    """Whether this is standard input, where a truncated last record means a failed writer."""

    @property
    def is_listed(self) -> bool:
        """Whether this file was found in a folder, and so may change there."""
        return self.format.is_file and not self.is_piped

    @property
    def weight(self) -> int:
        """About how many bytes of JSONL would be as much work."""
        is_compressed = self.codec or not self.format.is_text
        unpacked = self.size * (_TYPICAL_COMPRESSION if is_compressed else 1)
        return unpacked * self.format.effort + _FILE_OVERHEAD_BYTES


@dataclass(frozen=True)
class Slice:
    """A range of a file, in its format's own unit: bytes or rows. None is the end."""

    file: InputFile
    start: int = 0
    stop: int | None = None


class Chunk(NamedTuple):
    """Some consecutive lines or rows of a slice."""

    length: int
    """The number of lines or rows, blank ones included."""
    size: int
    """The bytes that the entries take in memory."""
    entries: list[tuple[int, Members | RecordError]]
    """The lines or rows that are not blank, each with its number in the chunk, from 1."""
    sides: tuple[pa.Array, ...] | None = None
    """The two sides of every entry, where they stay in Arrow. The entries then hold `{}`."""
    keys: Mapping[int, str] = {}
    """The keys of the entries that were members of an object, by the entries' numbers."""


def even_starts(length: int, count: int) -> list[int]:
    """Returns the starts of up to `count` ranges of even length.

    >>> even_starts(10, 4)
    [0, 2, 5, 7]
    """
    return sorted({length * number // count for number in range(count)})


def split_into_tasks(
    files: Sequence[InputFile], weight: int, workers: int
) -> Iterator[list[Slice]]:
    """Yields the slices of each task, which together have about this `weight`."""
    bundle: list[Slice] = []
    bundle_weight = 0
    for file in files:
        if bundle and (bundle_weight + file.weight > weight or not file.format.is_file):
            yield bundle
            bundle, bundle_weight = [], 0
        starts = [0]
        if file.weight > weight and file.doc_id is None and file.envelope is None:
            with read_errors_as_transient(file):
                starts = file.format.slice_starts(file, -(-file.weight // weight), workers)
        if len(starts) > 1 or not file.format.is_file:
            for start, stop in pairwise([*starts, None]):
                yield [Slice(file, start or 0, stop)]
        else:
            bundle.append(Slice(file))
            bundle_weight += file.weight
    if bundle:
        yield bundle


@contextmanager
def read_errors_as_transient(file: InputFile) -> Iterator[None]:
    """Makes a read error a `TransientError`, as the file may be an unfinished export."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise TransientError(redact(f"cannot read {file.location}: {cause}")) from None


def read_blocks(slice_: Slice) -> Iterator[bytes]:
    file = slice_.file
    if file.codec and not file.size:
        raise OSError("the compressed file is empty")
    with file.location.open() as stream:
        if file.codec:
            unpacked = pa.CompressedInputStream(stream, file.codec)
            yield from iter(partial(unpacked.read, _BLOCK_BYTES), b"")
        else:
            yield from _lines_in_range(stream, slice_.start, slice_.stop)


def _lines_in_range(stream: BinaryIO, start: int, stop: int | None) -> Iterator[bytes]:
    r"""Yields the lines that start within the range, so each line belongs to exactly one slice.

    >>> [b"".join(_lines_in_range(io.BytesIO(b"ab\ncd\nef"), *one)) for one in [(0, 4), (4, None)]]
    [b'ab\ncd\n', b'ef']
    """
    position = stream.seek(max(start - 1, 0))
    has_begun = start == 0
    while block := stream.read(_BLOCK_BYTES):
        last = -1 if stop is None else block.find(b"\n", max(stop - 1 - position, 0))
        position += len(block)
        if last >= 0:
            block = block[: last + 1]
        if not has_begun:
            _, newline, block = block.partition(b"\n")
            has_begun = bool(newline)
        yield block
        if last >= 0 or (not has_begun and stop is not None and position >= stop):
            return


def whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks that end with a line's end. A line far over the size limit loses its middle."""
    pending: list[bytes] = []
    size = 0
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*pending, memoryview(block)[:end]])
            pending, size = [block[end:]], len(block) - end
        elif size <= MAX_RECORD_BYTES + _BLOCK_BYTES:
            pending.append(block)
            size += len(block)
    if size:
        yield b"".join(pending)


def read_whole_text(file: InputFile) -> bytes:
    """Returns a file's content, or raises a `RecordError` if it is too large for one record."""
    content = bytearray()
    for block in read_blocks(Slice(file)):
        content += block
        if len(content) > MAX_RECORD_BYTES:
            raise TOO_LARGE.without_traceback()
    return bytes(content.removeprefix(BOM_UTF8))


def parse_lines(block: bytes, *, is_piped: bool = False) -> Chunk:
    """Parses each line of a block from `whole_lines` as a record."""
    if block.isspace() and len(block) <= MAX_RECORD_BYTES:
        return Chunk(block.count(b"\n"), 0, [])
    lines = [line.removeprefix(BOM_UTF8) for line in io.BytesIO(block)]
    parsed = enumerate(map(_parse_line, lines), start=1)
    entries = [(number, entry) for number, entry in parsed if entry is not None]
    is_open = lines[-1].lstrip().startswith(b"{") and not block.endswith(b"\n")
    if is_piped and is_open and isinstance(entries[-1][1], RecordError):
        raise OSError(ENDS_INSIDE_A_RECORD)
    return Chunk(len(lines), len(block), entries)


def _parse_line(line: bytes) -> Members | RecordError | None:
    if len(line) > MAX_RECORD_BYTES and len(line.rstrip(b"\r\n")) > MAX_RECORD_BYTES:
        return TOO_LARGE
    if not line or line.isspace():
        return None
    try:
        return parse_record(line)
    except RecordError as error:
        return error.without_traceback()
