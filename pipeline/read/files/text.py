"""Text files, plain or compressed: in blocks of bounded size, and as lines of JSON."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.units import NOT_ONE_RECORD, TOO_LARGE, Chunk, InputFile, Slice
from pipeline.read.records.raw import Members, parse_record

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
