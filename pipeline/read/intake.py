"""The first pass over the input: validates every record, and stores it in a part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from pipeline.base.storage import Location
from pipeline.base.tally import Tally
from pipeline.read.files.chunks import Chunk
from pipeline.read.files.finding import InputFile
from pipeline.read.files.jsonl import read_text
from pipeline.read.files.parquet import read_parquet
from pipeline.read.files.slices import Slice, cut, reading
from pipeline.read.layout import Feed, Layout
from pipeline.read.pairing.spill import Origin, Part, PartWriter
from pipeline.read.records.reader import RecordReader
from pipeline.workers.pools import Workers

_SMALLEST_PART, _LARGEST_PART = 1 << 20, 64 << 20
_PARTS_A_WORKER = 8


@dataclass(frozen=True)
class _Task:
    feed: Feed
    slices: Sequence[Slice]
    layout: Layout
    prefix: Location
    part_bytes: int


def take_in(
    feeds: dict[Feed, list[InputFile]],
    layout: Layout,
    scratch: Location,
    workers: Workers,
    tally: Tally,
) -> list[Part]:
    """All the records, in the order of the inputs."""
    weight = sum(file.weight for files in feeds.values() for file in files)
    share = weight // (_PARTS_A_WORKER * workers.count) + 1 if workers.count > 1 else _LARGEST_PART
    part_bytes = min(max(share, _SMALLEST_PART), _LARGEST_PART)
    tasks = [
        _Task(feed, slices, layout, scratch / f"{feed}-{number}", part_bytes)
        for feed, files in feeds.items()
        for number, slices in enumerate(cut(files, part_bytes, workers.count))
    ]
    parts: list[Part] = []
    lines_before = 0
    for task, (found, lines, noticed) in zip(
        tasks, workers.map("reading", _read, tasks), strict=True
    ):
        lines_before = lines_before if task.slices[0].start else 0
        parts += [replace(part, lines_before=lines_before) for part in found]
        lines_before += lines
        tally.add(noticed)
    return parts


def _read(task: _Task) -> tuple[list[Part], int, Tally]:
    tally = Tally()
    reader = RecordReader(task.layout, task.feed, tally)
    # A file that swells when it is unpacked must not fill the disk.
    compress = any(one.file.codec for one in task.slices)
    with PartWriter(task.feed, task.prefix, task.part_bytes, compress=compress) as writer:
        lines = [_read_slice(one, reader, writer, tally) for one in task.slices]
        writer.flush()
    tally.counts[f"{task.feed} records"] = sum(part.length for part in writer.parts)
    return writer.parts, lines[-1], tally


def _read_slice(part: Slice, reader: RecordReader, writer: PartWriter, tally: Tally) -> int:
    file, lines = part.file, 0
    chunks = _chunks(part, reader)
    start, found = _look_ahead(chunks)
    is_whole_file = part == Slice(file)
    stem = file.stem if is_whole_file and found == 1 else None
    if is_whole_file and not found:
        tally.note("empty files", [file.location.shown])
    for chunk in chain(start, chunks):
        numbered = [
            (lines + number, record)
            for number, entry in chunk.entries
            for record in reader.read(entry, stem)
        ]
        writer.add(Origin(file.name, file.location.shown), numbered, chunk)
        lines += chunk.length
    return lines


def _look_ahead(chunks: Iterator[Chunk]) -> tuple[list[Chunk], int]:
    """Enough chunks to tell no record from one, and one from many; and the records in them."""
    start, found = [], 0
    while found < 2 and (chunk := next(chunks, None)):
        start.append(chunk)
        found += len(chunk.entries)
    return start, found


def _chunks(part: Slice, reader: RecordReader) -> Iterator[Chunk]:
    is_parquet = part.file.format == "parquet"
    with reading(part.file):
        yield from read_parquet(part, reader.wanted) if is_parquet else read_text(part)
