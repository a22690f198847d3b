"""JSONL and JSON files, plain or compressed, in blocks of bounded size."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.chunks import TOO_LARGE, Chunk
from pipeline.read.files.json_splitter import as_lines
from pipeline.read.files.slices import Slice
from pipeline.read.records.raw import Members, parse_record

_BLOCK_BYTES = 1 << 18


def read_text(part: Slice) -> Iterator[Chunk]:
    blocks = read_blocks(part)
    for block in _joined(as_lines(blocks) if part.file.format == "json" else blocks):
        if block.isspace() and len(block) <= MAX_RECORD_BYTES:
            yield Chunk(block.count(b"\n"), 0, [])
        else:
            entries = [_entry(line.removeprefix(BOM_UTF8)) for line in io.BytesIO(block)]
            numbered = enumerate(entries, start=1)
            yield Chunk(
                len(entries), len(block), [(n, entry) for n, entry in numbered if entry is not None]
            )


def read_blocks(part: Slice) -> Iterator[bytes]:
    file = part.file
    if file.codec and not file.size:
        raise OSError("the compressed file is empty")
    with file.location.open() as stream:
        if file.codec:
            unpacked = pa.CompressedInputStream(stream, file.codec)
            yield from iter(partial(unpacked.read, _BLOCK_BYTES), b"")
        else:
            yield from _whole_lines(stream, part.start, part.stop)


def _entry(line: bytes) -> Members | RecordError | None:
    if len(line) > MAX_RECORD_BYTES and len(line.rstrip(b"\r\n")) > MAX_RECORD_BYTES:
        return TOO_LARGE
    if not line or line.isspace():
        return None
    try:
        return parse_record(line)
    except RecordError as error:
        return error.bare()


def _whole_lines(stream: BinaryIO, start: int, stop: int | None) -> Iterator[bytes]:
    """The lines that start within the range, so that each line belongs to exactly one slice."""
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


def _joined(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that end where a line does. Of a line far over the limit, the middle is dropped."""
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
