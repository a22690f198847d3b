"""Takes the records out of a YAML file one at a time, so that it may be larger than memory.

>>> text = YamlRecords(Content(iter([b"count: 2\\nhosts: {a: {on: 1}, b: down}"])), "1.2")
>>> list(text.records(Envelope(("hosts",))))
[Member(key='a', value={'on': 1}), Member(key='b', value='down')]

YAML: each document is a record or a list of records, with its numbers as written.
"""

import re
from codecs import BOM_UTF8, utf_8_decode
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import NamedTuple, cast

import msgspec

from pipeline.read.files.units import (
    NO_RECORDS,
    NOT_ONE_RECORD,
    TOO_LARGE,
    Chunk,
    Format,
    InputFile,
    Slice,
    read_blocks,
    whole_text,
)
from pipeline.read.layout import Envelope, Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.raw import Members, parse_record
from pipeline.support.errors import RecordError, UsageError
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.values import MAX_RECORD_BYTES
from pipeline.syntax.yaml_text import TOO_DEEP, Event, YamlError, YamlText, parser_fault

NOTHING_THERE = object()

_NESTING = {"mapping_start": 1, "sequence_start": 1, "mapping_end": -1, "sequence_end": -1}
_MOST_GROWTH = 100
"""How many times larger than their text aliases may make all the records of a file."""
_MOST_EVENTS = 500_000
"""Of a document that is kept in case it is no envelope. Kubernetes stores none that large."""


class Member(NamedTuple):
    """What stands where a record should."""

    key: str | None
    value: object
    """A `YamlError` if it alone is at fault, and `NOTHING_THERE` for an envelope that has none."""


class Content:
    """A file's bytes: their `start`, which is all of most files, and the whole as a stream."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        first, size = [], 0
        while size <= MAX_RECORD_BYTES and (block := next(blocks, None)) is not None:
            first.append(block)
            size += len(block)
        self.start, self.is_large = b"".join(first).removeprefix(BOM_UTF8), size > MAX_RECORD_BYTES
        self._blocks = filter(None, chain([self.start], blocks))
        self.failure: Exception | None = None
        """The parser would report a file that is cut short as one that is no YAML."""

    def read(self, size: int) -> bytes:
        try:
            return next(self._blocks, b"")
        except Exception as error:
            self.failure = error
            raise


class YamlRecords(YamlText):
    def __init__(self, content: Content, version: str | None) -> None:
        self._content = content
        self._open = 0
        """How many lists and mappings are."""
        self._room = MAX_RECORD_BYTES
        self._kept: list[Event] | None = None
        super().__init__(utf_8_decode(content.start, "strict", not content.is_large)[0], version)
        self._events = self._counted(self._events)

    def records(self, envelope: Envelope | None) -> Iterator[Member]:
        """A document that is a list stands for its elements, unless a pointer leads into it."""
        for root in self._roots():
            if root["type"] == "sequence_start" and (not envelope or envelope.is_in_each_element):
                for element in self._until("sequence_end"):
                    yield from self._unwrapped(element, envelope)
            elif root["type"] != "scalar" or self._record(root) not in (None, ""):
                yield from self._unwrapped(root, envelope)

    def _parse(self) -> Iterator[Event]:
        if not self._content.is_large:
            yield from super()._parse()
            return
        from pyrs_yaml import YAML, YamlParseError

        try:
            yield from cast(Iterator[Event], YAML().load_stream(self._content))
        except YamlParseError as error:
            raise self._content.failure or parser_fault(error) from None

    def _counted(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            if event["type"] == "scalar":
                self._room += _MOST_GROWTH * (len(event["value"]) + 1)
            else:
                self._open += _NESTING.get(event["type"], 0)
            if self._kept is not None and len(self._kept) < _MOST_EVENTS:
                self._kept.append(event)
            yield event

    def _unwrapped(self, event: Event, envelope: Envelope | None) -> Iterator[Member]:
        if envelope is None:
            yield Member(None, self._record(event))
            return
        self._kept = [] if envelope.is_optional else None
        has_records = yield from self._members_at(event, envelope.pointer)
        kept, self._kept = self._kept, None
        if has_records:
            return
        if kept is None:
            yield Member(None, NOTHING_THERE)
        elif len(kept) == _MOST_EVENTS:
            yield Member(None, YamlError(f"has over {_MOST_EVENTS:,} parts", kind="size"))
        else:
            # It was no envelope, so its events are gone through again, as those of a record.
            rest, self._events = self._events, self._counted(iter([event, *kept]))
            yield Member(None, self._record(next(self._events)))
            self._events = rest

    def _members_at(self, event: Event, pointer: Pointer) -> Generator[Member, None, bool]:
        """Returns whether a list or a mapping is there. What lies beside it may define anchors."""
        if event["type"] not in _NESTING:
            return False
        if has_records := not pointer:
            self._kept = None
        is_mapping, positions = event["type"] == "mapping_start", map(str, count())
        for child in self._until("mapping_end" if is_mapping else "sequence_end"):
            key = self._key(child, self._node(child, 0, is_key=True)) if is_mapping else None
            value = next(self._events) if is_mapping else child
            if not pointer:
                yield Member(key, self._record(value))
            elif (key if is_mapping else next(positions)) == pointer[0]:
                has_records |= yield from self._members_at(value, pointer[1:])
            else:
                self._record(value)
        return has_records

    def _record(self, event: Event) -> object:
        """Returns its value, or skips the rest of it and returns its fault.

        A fault of syntax is raised. A key that stands twice may be two records that lost a dash.
        """
        outside = self._open - _NESTING.get(event["type"], 0)
        try:
            value = self._node(event, depth=0)
        except YamlError as fault:
            while fault.kind != "syntax" and self._open > outside and next(self._events, None):
                pass
            if fault.kind == "syntax" or self._open > outside:
                raise
            return fault.with_traceback(None)
        finally:
            size, self._size = self._size, 0
        self._room -= size
        if self._room < 0:
            raise YamlError(f"its aliases make it over {_MOST_GROWTH} times as large")
        return value


_UNINDENTED = re.compile(rb"^[^\s#%].*", re.MULTILINE)
_CHUNK_BYTES = 1 << 18
_JSON = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.json))


class Yaml(Format):
    name = "yaml"
    extensions = ("yaml", "yml")
    only_if_given = is_for_documents = has_envelopes = True
    effort = 10

    def __init__(self, version: str | None = None, tally: FeedTally | None = None) -> None:
        self._version, self._tally = version, tally or FeedTally()

    def for_run(self, layout: Layout, tally: FeedTally) -> "Yaml":
        return Yaml(layout.yaml or (PRESETS[layout.preset].yaml if layout.preset else None), tally)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        file, has_yielded = slice_.file, False
        content = Content(read_blocks(slice_))
        try:
            with _as_record_errors():
                text = YamlRecords(content, self._version)
                for chunk in _chunks(text.records(file.envelope)):
                    has_yielded = True
                    yield chunk
            self._note_versions(text, file.location.shown)
        except RecordError as fault:
            if has_yielded or file.envelope or _may_hold_several(content.start):
                raise UsageError(
                    f"cannot tell the records of {file.location} apart: {fault.message}"
                ) from None
            yield Chunk(1, 0, [(1, fault.bare())])

    def read_whole(self, file: InputFile, wanted: Wanted) -> Members:
        return self.parse_record(whole_text(file), file.location.shown)

    def parse_record(self, content: bytes, source: str) -> Members:
        if (document := self._document(content, source)) is None:
            raise NOT_ONE_RECORD.bare()
        return parse_record(_as_json(document))

    def parse_layer(self, content: bytes, source: str) -> Members:
        """A file with nothing but comments is an empty object."""
        document = self._document(content, source)
        return {} if document is None else parse_record(_as_json(document))

    def _document(self, content: bytes, source: str) -> object:
        """Returns None for a file with nothing but comments."""
        with _as_record_errors():
            text = YamlText(content.decode("utf-8-sig"), self._version)
            document, *more = text.documents() or [None]
        if more:
            cause = "the file holds several YAML documents, parted by ---"
            raise RecordError("invalid_record", cause)
        self._note_versions(text, source)
        return document

    def _note_versions(self, text: YamlText, source: str) -> None:
        self._tally.ambiguous_values += len(text.ambiguous_lines)
        self._tally.ambiguous_places += (f"{source}:{line}" for line in text.ambiguous_lines[:1])


@contextmanager
def _as_record_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise RecordError("invalid_json", "the file is not UTF-8", f"byte {error.start}") from None
    except YamlError as error:
        raise _fault_of(error) from None


def _chunks(members: Iterator[Member]) -> Iterator[Chunk]:
    entries: list[tuple[int, Members | RecordError]] = []
    keys: dict[int, str] = {}
    size = 0
    for key, value in members:
        entries.append((len(entries) + 1, entry := _entry(value)))
        keys |= {} if key is None else {len(entries): key}
        size += 1 if isinstance(entry, RecordError) else 1 + sum(map(len, entry.values()))
        if size >= _CHUNK_BYTES:
            yield Chunk(len(entries), size, entries, keys=keys)
            entries, keys, size = [], {}, 0
    yield Chunk(len(entries), size, entries, keys=keys)


def _entry(value: object) -> Members | RecordError:
    if value is NOTHING_THERE:
        return NO_RECORDS
    if isinstance(value, YamlError):
        return _fault_of(value)
    try:
        return parse_record(text) if len(text := _as_json(value)) <= MAX_RECORD_BYTES else TOO_LARGE
    except RecordError as fault:
        return fault.bare()


def _fault_of(error: YamlError) -> RecordError:
    if error.kind == "size":
        return RecordError("too_large", f"the record {error.problem}")
    if error.kind == "version":
        return RecordError("invalid_record", error.problem, error.place)
    return RecordError("invalid_json", f"the file is not YAML: {error.problem}", error.place)


def _as_json(value: object) -> bytes:
    try:
        return _JSON.encode(value)
    except RecursionError:
        raise RecordError("too_large", f"the record {TOO_DEEP}") from None


def _may_hold_several(content: bytes) -> bool:
    """Looks for a second document, or for a list at the margin that is not the value of a key."""
    is_below_a_key = False
    for number, line in enumerate(_UNINDENTED.findall(content)):
        if line.startswith(b"---"):
            if number:
                return True
        elif not line.startswith((b"-", b"[")):
            is_below_a_key = line.partition(b" #")[0].rstrip().endswith(b":")
        elif not is_below_a_key:
            return True
    return False
