"""The units of reading: a file in some format, a slice of it, and a chunk of its records.

Text files, plain or compressed: in blocks of bounded size, and as lines of JSON.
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
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.flat import Columns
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

_TYPICAL_COMPRESSION = 8
_COST_OF_A_FILE = 2048


class Format(ABC):
    """All that the rest of twindiff knows of an input format."""

    name: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]]
    is_text: ClassVar[bool] = True
    """Text may be compressed as a whole. Other formats see to that themselves."""
    is_file: ClassVar[bool] = True
    only_if_given: ClassVar[bool] = False
    """Whether a file in a folder counts only under `--format`, as such files are seldom records."""
    is_for_documents: ClassVar[bool] = False
    """Whether it counts too where documents are kept as files: by path, or as manifests."""
    has_envelopes: ClassVar[bool] = False
    """Whether `--records-at` applies to it."""
    effort: ClassVar[int] = 1
    """How many times its size counts when work is shared out, if it is slow to parse."""

    def for_run(self, layout: Layout, tally: FeedTally) -> "Format":
        """Returns the format as the flags set it. What it notices in a file goes into `tally`."""
        return self

    def columns(self, file: "InputFile", wanted: Wanted) -> Columns | None:
        """Returns those of a file whose cells have no types."""
        return None

    @abstractmethod
    def read(self, slice_: "Slice", wanted: Wanted) -> Iterator["Chunk"]:
        """Raises `OSError` for a file that is cut short, and `UsageError` if no retry can help."""

    def read_whole(self, file: "InputFile", wanted: Wanted) -> Members:
        """Returns the record of a file that has to hold just one, or raises a `RecordError`."""
        entries = (entry for chunk in self.read(Slice(file), wanted) for _, entry in chunk.entries)
        record, *more = list(islice(entries, 2)) or [NOT_ONE_RECORD]
        if more:
            raise NOT_ONE_RECORD.bare()
        if isinstance(record, RecordError):
            raise record.bare()
        return record

    def slice_starts(self, file: "InputFile", count: int, workers: int) -> list[int]:
        """Returns where up to `count` slices of even size start. By default a file is one."""
        return [0]


@dataclass(frozen=True)
class InputFile:
    location: Location
    name: str
    """Its path below the INPUT, or its own name: the FILE of a FILE:NUMBER id."""
    size: int
    version: Hashable
    """Equal for as long as the file is neither changed nor replaced. A Delta table's number."""
    stem: str
    format: Format
    is_format_assumed: bool
    """Neither its name nor `--format` tells."""
    codec: str | None
    partitions: tuple[tuple[str, str], ...]
    """The `key=value` folders between the INPUT and the file."""
    doc_id: str | None = None
    """If its path gives an id: that of its one record."""
    labels: tuple[tuple[str, str], ...] = ()
    """Those that a template finds in its path."""
    envelope: Envelope | None = None
    is_piped: bool = False
    """If so, a last record that is not whole tells of a writer that failed."""

    @property
    def is_listed(self) -> bool:
        """Whether it is a file that was found in a folder, and so may change there."""
        return self.format.is_file and not self.is_piped

    @property
    def weight(self) -> int:
        """About how many bytes of JSONL would be as much work."""
        is_packed = self.codec or not self.format.is_text
        return (
            self.size * (_TYPICAL_COMPRESSION if is_packed else 1) * self.format.effort
            + _COST_OF_A_FILE
        )


@dataclass(frozen=True)
class Slice:
    """A range of a file, in its format's own unit: bytes or rows. None is the end."""

    file: InputFile
    start: int = 0
    stop: int | None = None


class Chunk(NamedTuple):
    """Some consecutive lines or rows of a slice."""

    length: int
    """How many, blank ones included."""
    size: int
    """The bytes that its entries keep in memory."""
    entries: list[tuple[int, Members | RecordError]]
    """Those that are not blank, each with its number in the chunk, from 1."""
    sides: tuple[pa.Array, ...] | None = None
    """The two sides of every entry, where they stay in Arrow. The entries then hold `{}`."""
    keys: Mapping[int, str] = {}
    """By number: the keys of the entries that were members of an object."""


def evenly(length: int, count: int) -> list[int]:
    """Returns the starts of up to `count` ranges of even length.

    >>> evenly(10, 4)
    [0, 2, 5, 7]
    """
    return sorted({length * number // count for number in range(count)})


def cut(files: Sequence[InputFile], weight: int, workers: int) -> Iterator[list[Slice]]:
    """Yields the slices of each task, which together have about this `weight`."""
    bundle: list[Slice] = []
    gathered = 0
    for file in files:
        if bundle and (gathered + file.weight > weight or not file.format.is_file):
            yield bundle
            bundle, gathered = [], 0
        starts = [0]
        if file.weight > weight and file.doc_id is None and file.envelope is None:
            with reading(file):
                starts = file.format.slice_starts(file, -(-file.weight // weight), workers)
        if len(starts) > 1 or not file.format.is_file:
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
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise TransientError(redact(f"cannot read {file.location}: {cause}")) from None


ENDS_INSIDE_A_RECORD = "it ends inside a record; has the command before the pipe failed?"

_BLOCK_BYTES = 1 << 18


def chunk_of_lines(block: bytes, *, is_piped: bool = False) -> Chunk:
    """Parses each line as a record. It takes one of the blocks that `whole_lines` yields."""
    if block.isspace() and len(block) <= MAX_RECORD_BYTES:
        return Chunk(block.count(b"\n"), 0, [])
    lines = [line.removeprefix(BOM_UTF8) for line in io.BytesIO(block)]
    parsed = enumerate(map(_entry, lines), start=1)
    entries = [(number, entry) for number, entry in parsed if entry is not None]
    is_open = lines[-1].lstrip().startswith(b"{") and not block.endswith(b"\n")
    if is_piped and is_open and isinstance(entries[-1][1], RecordError):
        raise OSError(ENDS_INSIDE_A_RECORD)
    return Chunk(len(lines), len(block), entries)


def one_record(file: InputFile) -> Members:
    """Parses a whole file as one JSON object."""
    if not (text := whole_text(file)).strip():
        raise NOT_ONE_RECORD.bare()
    return parse_record(text)


def whole_text(file: InputFile) -> bytes:
    """Raises a `RecordError` for more than one record may hold."""
    content = bytearray()
    for block in read_blocks(Slice(file)):
        content += block
        if len(content) > MAX_RECORD_BYTES:
            raise TOO_LARGE.bare()
    return bytes(content.removeprefix(BOM_UTF8))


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


def _entry(line: bytes) -> Members | RecordError | None:
    if len(line) > MAX_RECORD_BYTES and len(line.rstrip(b"\r\n")) > MAX_RECORD_BYTES:
        return TOO_LARGE
    if not line or line.isspace():
        return None
    try:
        return parse_record(line)
    except RecordError as error:
        return error.bare()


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
    """Yields blocks that end with a line. Of a line far over the limit, the middle is dropped."""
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
