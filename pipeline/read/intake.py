"""The first pass over the input: validates every record, and stores it in a spill file."""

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
    read_errors_as_transient,
    split_into_tasks,
)
from pipeline.read.layout import Envelope, Feed, Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import FileRecords, SourceFile, SpillFile, SpillWriter
from pipeline.read.records.addresses import FeedPointers, WantedFields
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.raw import Members
from pipeline.read.records.reader import Record, RecordReader
from pipeline.support.errors import (
    INIT_ADVICE,
    RecordError,
    TransientError,
    TwindiffError,
    UsageError,
)
from pipeline.support.storage import Location
from pipeline.support.workers import Workers
from pipeline.syntax import pointers

MIN_TASK_BYTES, MAX_TASK_BYTES = 1 << 20, 8 * BATCH_BYTES
_TASKS_PER_WORKER = 4
_FILES_SAMPLED = 8
_STREAM_SPILL_BYTES = 2 * BATCH_BYTES
"""A stream's size is not known beforehand. This gives all workers some work, in few files."""

Feeds = Mapping[Feed, Sequence[InputFile]]


@dataclass(frozen=True)
class _ReadTask:
    feed: Feed
    slices: Sequence[Slice]
    layout: Layout
    prefix: Location
    spill_bytes: int

    @property
    def reads_files(self) -> bool:
        return self.slices[0].file.format.is_file


class _ReadResult(NamedTuple):
    spilled: list[SpillFile]
    lines: int
    """The number of lines in the task's last slice, whose file the next task may continue."""
    tally: FeedTally


def read_feeds(
    feeds: Feeds, layout: Layout, scratch: Location, workers: Workers
) -> tuple[list[SpillFile], dict[Feed, FeedTally]]:
    """Returns all the records, in the order of the inputs, and what was noticed in each feed."""
    feeds = _assign_envelopes(feeds, layout)
    weight = sum(file.weight for files in feeds.values() for file in files)
    task_bytes = _task_bytes(weight, workers.count)
    tasks = [
        _ReadTask(feed, slices, layout, scratch / f"{feed}-{number}", task_bytes)
        for feed, files in feeds.items()
        for number, slices in enumerate(split_into_tasks(files, task_bytes, workers.count))
    ]
    spilled: list[SpillFile] = []
    tallies = {feed: FeedTally() for feed in feeds}
    lines_before = 0
    file_results = iter(
        workers.map("reading", _run_task, [task for task in tasks if task.reads_files])
    )
    for task in tasks:
        result = next(file_results) if task.reads_files else _run_task(task)
        lines_before = lines_before if task.slices[0].start else 0
        spilled += [replace(file, lines_before=lines_before) for file in result.spilled]
        lines_before += result.lines
        tallies[task.feed] += result.tally
    return [replace(file, needs_ids=tallies[file.feed].with_an_id > 0) for file in spilled], tallies


def _task_bytes(weight: int, workers: int) -> int:
    """Returns a task's size: less than a batch, or whole batches, as a batch has a fixed cost."""
    even = weight // (_TASKS_PER_WORKER * workers) + 1 if workers > 1 else MAX_TASK_BYTES
    rounded = round(even / BATCH_BYTES) * BATCH_BYTES if even > BATCH_BYTES else even
    return min(max(rounded, MIN_TASK_BYTES), MAX_TASK_BYTES)


def _run_task(task: _ReadTask) -> _ReadResult:
    tally = FeedTally()
    reader = RecordReader(task.layout, task.feed, tally)
    # A file that swells when it is unpacked must not fill the disk.
    compress = any(slice_.file.codec for slice_ in task.slices)
    spill_bytes = task.spill_bytes if task.reads_files else _STREAM_SPILL_BYTES
    with SpillWriter(task.feed, task.prefix, spill_bytes, compress=compress) as writer:
        lines = [_read_slice(slice_, task, reader, writer, tally) for slice_ in task.slices]
        writer.flush()
    tally.records = sum(file.length for file in writer.files)
    return _ReadResult(writer.files, lines[-1], tally)


def _read_slice(
    slice_: Slice, task: _ReadTask, reader: RecordReader, writer: SpillWriter, tally: FeedTally
) -> int:
    file, lines = slice_.file, 0
    with read_errors_as_transient(file):
        columns = file.format.columns(file, reader.wanted)
    if columns:
        reader = RecordReader(task.layout, task.feed, tally, columns)
    chunks = read_chunks(slice_, file.format.for_run(task.layout, tally), reader.wanted)
    head, head_records = _look_ahead(chunks)
    is_whole_file = slice_ == Slice(file)
    stem = file.stem if is_whole_file and head_records == 1 and file.is_listed else None
    if is_whole_file and not head_records:
        if file.is_piped:
            raise TransientError("standard input is empty; has the command before the pipe failed?")
        tally.empty_files += [file.location.shown]
    good_minus_bad = 0
    for chunk in chain(head, chunks):
        numbers, records = _read_records(chunk, file, reader, stem)
        origin = SourceFile(file.name, file.location.shown)
        writer.add(FileRecords(origin, [lines + number for number in numbers], records), chunk)
        lines += chunk.length
        if file.is_format_assumed:
            good_minus_bad += sum(
                -1 if isinstance(entry, RecordError) else 1 for _, entry in chunk.entries
            )
    if good_minus_bad < 0:
        tally.misread_files += [file.location.shown]
    return lines


def _read_records(
    chunk: Chunk, file: InputFile, reader: RecordReader, stem: str | None
) -> tuple[Sequence[int], list[Record]]:
    """Returns a chunk's records with their numbers. The file's path may add an id and labels."""
    keys = reader.ids_from_keys(chunk.entries, chunk.keys) if chunk.keys else {}
    ids = keys if file.doc_id is None else {1: file.doc_id}
    numbers, records = reader.read_all(chunk.entries, stem, ids)
    for record in records if file.labels else ():
        record.labels = tuple(sorted(dict(record.labels + file.labels).items()))
    return numbers, records


def _look_ahead(chunks: Iterator[Chunk]) -> tuple[list[Chunk], int]:
    """Reads chunks until they hold two records or the slice ends. Returns them, and the count."""
    head, records = [], 0
    while records < 2 and (chunk := next(chunks, None)):
        head.append(chunk)
        records += len(chunk.entries)
    return head, records


def read_chunks(slice_: Slice, format_: Format, wanted: WantedFields) -> Iterator[Chunk]:
    with read_errors_as_transient(slice_.file):
        if slice_.file.doc_id is None:
            yield from format_.read(slice_, wanted)
        else:
            yield Chunk(1, slice_.file.size, [(1, _read_only_record(slice_.file, format_, wanted))])


def _read_only_record(
    file: InputFile, format_: Format, wanted: WantedFields
) -> Members | RecordError:
    try:
        return format_.read_whole(file, wanted)
    except RecordError as error:
        return error.without_traceback()


def _assign_envelopes(feeds: Feeds, layout: Layout) -> Feeds:
    """Marks the files whose records lie in an envelope: the one at `--records-at`, or the preset's.

    Of two feeds, `--records-at` applies only to one that has records there. In that feed, a value
    that lacks the pointer, such as an API's error message, is a reject.
    """
    if layout.records_at is None:
        envelope = PRESETS[layout.preset].envelope if layout.preset else None
        return _wrap(envelope, feeds) if envelope else feeds
    wrapped = _wrap(Envelope(pointers.parse(layout.records_at)), feeds)
    with_records = {
        feed: files
        for feed, files in wrapped.items()
        if any(file.envelope for file in files)
        and (len(feeds) == 1 or _has_records(files, layout, feed))
    }
    if not with_records:
        raise UsageError(
            f"no file of JSON or YAML has records at --records-at {layout.records_at!r};"
            f" {INIT_ADVICE}"
        )
    return {**feeds, **with_records}


def _wrap(envelope: Envelope, feeds: Feeds) -> Feeds:
    def wrap(file: InputFile) -> InputFile:
        takes_envelope = file.format.has_envelopes and file.doc_id is None
        return replace(file, envelope=envelope) if takes_envelope else file

    return {feed: list(map(wrap, files)) for feed, files in feeds.items()}


def _has_records(files: Sequence[InputFile], layout: Layout, feed: Feed) -> bool:
    """Whether the first few files of a feed have records in their envelopes.

    Every object has members at the root, so the members count as records only if most of them are
    objects and none is the id field.
    """
    wanted, lacking, votes = FeedPointers(layout, feed).wanted, 0, []
    for file in [file for file in files if file.envelope][:_FILES_SAMPLED]:
        # The run itself says what is wrong with a damaged file.
        with suppress(TwindiffError), read_errors_as_transient(file):
            chunks = file.format.for_run(layout, FeedTally()).read(Slice(file), wanted)
            if chunk := next((chunk for chunk in chunks if chunk.entries), None):
                if not wanted.ids.isdisjoint(chunk.keys.values()):
                    return False
                entries = [entry for _, entry in chunk.entries if entry is not NO_RECORDS]
                lacking += len(chunk.entries) - len(entries)
                votes += [-1 if isinstance(entry, RecordError) else 1 for entry in entries]
    return sum(votes) > 0 or not (votes or lacking)
