"""The first pass over the input: validates every record, and stores it in a spill file.

Decides to which of a run's feeds `--records-at` applies.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from pipeline.read.files.units import (
    BATCH_BYTES,
    NO_RECORDS,
    Chunk,
    Format,
    InputFile,
    Slice,
    cut,
    reading,
)
from pipeline.read.layout import Envelope, Feed, Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import Origin, Part, SpillFile, SpillWriter
from pipeline.read.records.addresses import Addresses, Wanted
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.raw import Members
from pipeline.read.records.reader import Record, RecordReader
from pipeline.support.errors import SEE_INIT, RecordError, TransientError, TwindiffError, UsageError
from pipeline.support.storage import Location
from pipeline.support.workers import Workers
from pipeline.syntax import pointers

SMALLEST_TASK, LARGEST_TASK = 1 << 20, 8 * BATCH_BYTES
_TASKS_A_WORKER = 4
_SPILL_OF_A_STREAM = 2 * BATCH_BYTES
"""Its size is not known beforehand. This gives the workers enough to share, in few files."""


@dataclass(frozen=True)
class _Task:
    feed: Feed
    slices: Sequence[Slice]
    layout: Layout
    prefix: Location
    spill_bytes: int

    @property
    def is_of_files(self) -> bool:
        return self.slices[0].file.format.is_file


class _Result(NamedTuple):
    spilled: list[SpillFile]
    lines: int
    """Those of its last slice, which the next task may continue."""
    tally: FeedTally


def take_in(
    feeds: Mapping[Feed, Sequence[InputFile]], layout: Layout, scratch: Location, workers: Workers
) -> tuple[list[SpillFile], dict[Feed, FeedTally]]:
    """Returns all the records, in the order of the inputs, and what was noticed in each feed."""
    feeds = with_envelopes(feeds, layout)
    weight = sum(file.weight for files in feeds.values() for file in files)
    task_bytes = _task_bytes(weight, workers.count)
    tasks = [
        _Task(feed, slices, layout, scratch / f"{feed}-{number}", task_bytes)
        for feed, files in feeds.items()
        for number, slices in enumerate(cut(files, task_bytes, workers.count))
    ]
    spilled: list[SpillFile] = []
    tallies = {feed: FeedTally() for feed in feeds}
    lines_before = 0
    of_files = iter(workers.map("reading", _read, [task for task in tasks if task.is_of_files]))
    for task in tasks:
        result = next(of_files) if task.is_of_files else _read(task)
        lines_before = lines_before if task.slices[0].start else 0
        spilled += [replace(file, lines_before=lines_before) for file in result.spilled]
        lines_before += result.lines
        tallies[task.feed] += result.tally
    return [replace(file, needs_ids=tallies[file.feed].with_an_id > 0) for file in spilled], tallies


def _task_bytes(weight: int, workers: int) -> int:
    """A batch has a fixed cost, so a task is a whole number of them, or less than one."""
    share = weight // (_TASKS_A_WORKER * workers) + 1 if workers > 1 else LARGEST_TASK
    whole = round(share / BATCH_BYTES) * BATCH_BYTES if share > BATCH_BYTES else share
    return min(max(whole, SMALLEST_TASK), LARGEST_TASK)


def _read(task: _Task) -> _Result:
    tally = FeedTally()
    reader = RecordReader(task.layout, task.feed, tally)
    # A file that swells when it is unpacked must not fill the disk.
    compress = any(slice_.file.codec for slice_ in task.slices)
    spill_bytes = task.spill_bytes if task.is_of_files else _SPILL_OF_A_STREAM
    with SpillWriter(task.feed, task.prefix, spill_bytes, compress=compress) as writer:
        lines = [_read_slice(slice_, task, reader, writer, tally) for slice_ in task.slices]
        writer.flush()
    tally.records = sum(file.length for file in writer.files)
    return _Result(writer.files, lines[-1], tally)


def _read_slice(
    slice_: Slice, task: _Task, reader: RecordReader, writer: SpillWriter, tally: FeedTally
) -> int:
    file, lines = slice_.file, 0
    with reading(file):
        columns = file.format.columns(file, reader.wanted)
    if columns:
        reader = RecordReader(task.layout, task.feed, tally, columns)
    chunks = chunks_in(slice_, file.format.for_run(task.layout, tally), reader.wanted)
    start, found = _look_ahead(chunks)
    is_whole_file = slice_ == Slice(file)
    stem = file.stem if is_whole_file and found == 1 and file.is_listed else None
    if is_whole_file and not found:
        if file.is_piped:
            raise TransientError("standard input is empty; has the command before the pipe failed?")
        tally.empty_files += [file.location.shown]
    good_lines_ahead = 0
    for chunk in chain(start, chunks):
        numbers, records = _records_in(chunk, file, reader, stem)
        origin = Origin(file.name, file.location.shown)
        writer.add(Part(origin, [lines + number for number in numbers], records), chunk)
        lines += chunk.length
        if file.is_format_assumed:
            good_lines_ahead += sum(
                -1 if isinstance(entry, RecordError) else 1 for _, entry in chunk.entries
            )
    if good_lines_ahead < 0:
        tally.misread_files += [file.location.shown]
    return lines


def _records_in(
    chunk: Chunk, file: InputFile, reader: RecordReader, stem: str | None
) -> tuple[Sequence[int], list[Record]]:
    """Returns the numbers and the records, with the id and the labels that the file's path has."""
    keys = reader.ids_from_keys(chunk.entries, chunk.keys) if chunk.keys else {}
    ids = keys if file.doc_id is None else {1: file.doc_id}
    numbers, records = reader.read_all(chunk.entries, stem, ids)
    for record in records if file.labels else ():
        record.labels = tuple(sorted(dict(record.labels + file.labels).items()))
    return numbers, records


def _look_ahead(chunks: Iterator[Chunk]) -> tuple[list[Chunk], int]:
    """Returns enough chunks to tell no record from one and one from many, and their records."""
    start, found = [], 0
    while found < 2 and (chunk := next(chunks, None)):
        start.append(chunk)
        found += len(chunk.entries)
    return start, found


def chunks_in(slice_: Slice, format_: Format, wanted: Wanted) -> Iterator[Chunk]:
    with reading(slice_.file):
        if slice_.file.doc_id is None:
            yield from format_.read(slice_, wanted)
        else:
            yield Chunk(1, slice_.file.size, [(1, _only_record(slice_.file, format_, wanted))])


def _only_record(file: InputFile, format_: Format, wanted: Wanted) -> Members | RecordError:
    try:
        return format_.read_whole(file, wanted)
    except RecordError as fault:
        return fault.bare()


_FILES_LOOKED_AT = 8

Feeds = Mapping[Feed, Sequence[InputFile]]


def with_envelopes(feeds: Feeds, layout: Layout) -> Feeds:
    """In a feed that has the pointer, a value that lacks it, as an error does, is a reject."""
    if layout.records_at is None:
        envelope = PRESETS[layout.preset].envelope if layout.preset else None
        return (
            {feed: _within(envelope, files) for feed, files in feeds.items()} if envelope else feeds
        )
    envelope = Envelope(pointers.parse(layout.records_at))
    wrapped = {feed: _within(envelope, files) for feed, files in feeds.items()}
    having = {
        feed: files
        for feed, files in wrapped.items()
        if any(file.envelope for file in files)
        and (len(feeds) == 1 or _has_records(files, layout, feed))
    }
    if not having:
        raise UsageError(
            f"no file of JSON or YAML has records at --records-at {layout.records_at!r}; {SEE_INIT}"
        )
    return {**feeds, **having}


def _within(envelope: Envelope, files: Sequence[InputFile]) -> list[InputFile]:
    return [
        replace(file, envelope=envelope)
        if file.format.has_envelopes and file.doc_id is None
        else file
        for file in files
    ]


def _has_records(files: Sequence[InputFile], layout: Layout, feed: Feed) -> bool:
    """Any object has members at the root. They are records if most are objects, and none the id."""
    wanted, lacking, lead = Addresses(layout, feed).wanted, 0, []
    for file in [file for file in files if file.envelope][:_FILES_LOOKED_AT]:
        # The run itself says what is wrong with a damaged file.
        with suppress(TwindiffError), reading(file):
            chunks = file.format.for_run(layout, FeedTally()).read(Slice(file), wanted)
            if chunk := next((chunk for chunk in chunks if chunk.entries), None):
                if not wanted.ids.isdisjoint(chunk.keys.values()):
                    return False
                entries = [entry for _, entry in chunk.entries if entry is not NO_RECORDS]
                lacking += len(chunk.entries) - len(entries)
                lead += [-1 if isinstance(entry, RecordError) else 1 for entry in entries]
    return sum(lead) > 0 or not (lead or lacking)
