"""Reads YAML, in which each document is a record or a list of records. Numbers stay as written.

Records are taken out of the parser's events one at a time, so a file may be larger than memory.

>>> text = _RecordParser(_FileContent(iter([b"count: 2\\nhosts: {a: {on: 1}, b: down}"])), "1.2")
>>> list(text.records(Envelope(("hosts",))))
[_Candidate(key='a', value={'on': 1}), _Candidate(key='b', value='down')]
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
    read_whole_text,
)
from pipeline.read.layout import Envelope, Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.raw import Members, parse_record
from pipeline.support.errors import RecordError, UsageError
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.values import MAX_RECORD_BYTES
from pipeline.syntax.yaml_text import TOO_DEEP, YamlError, YamlEvent, YamlText, to_yaml_error

_NOTHING_THERE = object()
_NESTING = {"mapping_start": 1, "sequence_start": 1, "mapping_end": -1, "sequence_end": -1}
_MAX_ALIAS_GROWTH = 100
"""How many times larger than their text aliases may make all the records of a file."""
_MAX_KEPT_EVENTS = 500_000
"""The most events kept of a document in case it is no envelope. Kubernetes stores none as large."""
_UNINDENTED = re.compile(rb"^[^\s#%].*", re.MULTILINE)
_CHUNK_BYTES = 1 << 18
_JSON = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.json))


class Yaml(Format):
    name = "yaml"
    extensions = ("yaml", "yml")
    needs_format_flag = is_for_documents = has_envelopes = True
    effort = 10

    def __init__(self, version: str | None = None, tally: FeedTally | None = None) -> None:
        self._version, self._tally = version, tally or FeedTally()

    def for_run(self, layout: Layout, tally: FeedTally) -> "Yaml":
        return Yaml(layout.yaml or (PRESETS[layout.preset].yaml if layout.preset else None), tally)

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        file, has_yielded = slice_.file, False
        content = _FileContent(read_blocks(slice_))
        try:
            with _as_record_errors():
                text = _RecordParser(content, self._version)
                for chunk in _to_chunks(text.records(file.envelope)):
                    has_yielded = True
                    yield chunk
            self._count_ambiguous_values(text, file.location.shown)
        except RecordError as error:
            if has_yielded or file.envelope or _may_hold_several(content.start):
                raise UsageError(
                    f"cannot tell the records of {file.location} apart: {error.message}"
                ) from None
            yield Chunk(1, 0, [(1, error.without_traceback())])

    def read_whole(self, file: InputFile, wanted: WantedFields) -> Members:
        return self.parse_record(read_whole_text(file), file.location.shown)

    def parse_record(self, content: bytes, source: str) -> Members:
        if (document := self._parse_document(content, source)) is None:
            raise NOT_ONE_RECORD.without_traceback()
        return parse_record(_as_json(document))

    def parse_layer(self, content: bytes, source: str) -> Members:
        """Parses a layer. A file with nothing but comments is an empty object."""
        document = self._parse_document(content, source)
        return {} if document is None else parse_record(_as_json(document))

    def _parse_document(self, content: bytes, source: str) -> object:
        """Returns None for a file with nothing but comments."""
        with _as_record_errors():
            text = YamlText(content.decode("utf-8-sig"), self._version)
            document, *more = text.documents() or [None]
        if more:
            cause = "the file holds several YAML documents, parted by ---"
            raise RecordError("invalid_record", cause)
        self._count_ambiguous_values(text, source)
        return document

    def _count_ambiguous_values(self, text: YamlText, source: str) -> None:
        self._tally.ambiguous_values += len(text.ambiguous_lines)
        self._tally.ambiguous_locations += (f"{source}:{line}" for line in text.ambiguous_lines[:1])


class _Candidate(NamedTuple):
    """A value that stands where a record should, with its key if it is in a mapping."""

    key: str | None
    value: object
    """A `YamlError` if only this record is bad, or `_NOTHING_THERE` for an envelope with none."""


class _FileContent:
    """A file's bytes: the `start`, which is all of most files, and a stream of the whole."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        first, size = [], 0
        while size <= MAX_RECORD_BYTES and (block := next(blocks, None)) is not None:
            first.append(block)
            size += len(block)
        self.start, self.is_large = b"".join(first).removeprefix(BOM_UTF8), size > MAX_RECORD_BYTES
        self._blocks = filter(None, chain([self.start], blocks))
        self.read_error: Exception | None = None
        """The error in reading, kept as the parser would report a truncated file as bad YAML."""

    def read(self, size: int) -> bytes:
        try:
            return next(self._blocks, b"")
        except Exception as error:
            self.read_error = error
            raise


class _RecordParser(YamlText):
    def __init__(self, content: _FileContent, version: str | None) -> None:
        self._content = content
        self._depth = 0
        """How many lists and mappings are open."""
        self._bytes_left = MAX_RECORD_BYTES
        self._kept: list[YamlEvent] | None = None
        super().__init__(utf_8_decode(content.start, "strict", not content.is_large)[0], version)
        self._events = self._track_events(self._events)

    def records(self, envelope: Envelope | None) -> Iterator[_Candidate]:
        """Yields the records. A list stands for its elements, unless a pointer leads into it."""
        for root in self._roots():
            if root["type"] == "sequence_start" and (not envelope or envelope.is_in_each_element):
                for element in self._until("sequence_end"):
                    yield from self._unwrap(element, envelope)
            elif root["type"] != "scalar" or self._parse_value(root) not in (None, ""):
                yield from self._unwrap(root, envelope)

    def _parse(self) -> Iterator[YamlEvent]:
        if not self._content.is_large:
            yield from super()._parse()
            return
        from pyrs_yaml import YAML, YamlParseError

        try:
            yield from cast(Iterator[YamlEvent], YAML().load_stream(self._content))
        except YamlParseError as error:
            raise self._content.read_error or to_yaml_error(error) from None

    def _track_events(self, events: Iterator[YamlEvent]) -> Iterator[YamlEvent]:
        for event in events:
            if event["type"] == "scalar":
                self._bytes_left += _MAX_ALIAS_GROWTH * (len(event["value"]) + 1)
            else:
                self._depth += _NESTING.get(event["type"], 0)
            if self._kept is not None and len(self._kept) < _MAX_KEPT_EVENTS:
                self._kept.append(event)
            yield event

    def _unwrap(self, event: YamlEvent, envelope: Envelope | None) -> Iterator[_Candidate]:
        if envelope is None:
            yield _Candidate(None, self._parse_value(event))
            return
        self._kept = [] if envelope.is_optional else None
        has_records = yield from self._members_at(event, envelope.pointer)
        kept, self._kept = self._kept, None
        if has_records:
            return
        if kept is None:
            yield _Candidate(None, _NOTHING_THERE)
        elif len(kept) == _MAX_KEPT_EVENTS:
            yield _Candidate(None, YamlError(f"has over {_MAX_KEPT_EVENTS:,} parts", kind="size"))
        else:
            # The document is no envelope, so its events are replayed as those of a record.
            rest, self._events = self._events, self._track_events(iter([event, *kept]))
            yield _Candidate(None, self._parse_value(next(self._events)))
            self._events = rest

    def _members_at(self, event: YamlEvent, pointer: Pointer) -> Generator[_Candidate, None, bool]:
        """Yields the members of the list or mapping at a pointer, and returns whether there is one.

        The values beside the pointer are parsed too, as they may define anchors.
        """
        if event["type"] not in _NESTING:
            return False
        if has_records := not pointer:
            self._kept = None
        is_mapping, positions = event["type"] == "mapping_start", map(str, count())
        for child in self._until("mapping_end" if is_mapping else "sequence_end"):
            key = self._key(child, self._node(child, 0, is_key=True)) if is_mapping else None
            value = next(self._events) if is_mapping else child
            if not pointer:
                yield _Candidate(key, self._parse_value(value))
            elif (key if is_mapping else next(positions)) == pointer[0]:
                has_records |= yield from self._members_at(value, pointer[1:])
            else:
                self._parse_value(value)
        return has_records

    def _parse_value(self, event: YamlEvent) -> object:
        """Returns the value that starts at `event`, or skips the rest of it and returns its error.

        A syntax error is raised. So is a repeated key, which may be two records that lost a dash.
        """
        outside = self._depth - _NESTING.get(event["type"], 0)
        try:
            value = self._node(event, depth=0)
        except YamlError as error:
            while error.kind != "syntax" and self._depth > outside and next(self._events, None):
                pass
            if error.kind == "syntax" or self._depth > outside:
                raise
            return error.with_traceback(None)
        finally:
            size, self._size = self._size, 0
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise YamlError(f"its aliases make it over {_MAX_ALIAS_GROWTH} times as large")
        return value


@contextmanager
def _as_record_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise RecordError("invalid_json", "the file is not UTF-8", f"byte {error.start}") from None
    except YamlError as error:
        raise _to_record_error(error) from None


def _to_chunks(members: Iterator[_Candidate]) -> Iterator[Chunk]:
    entries: list[tuple[int, Members | RecordError]] = []
    keys: dict[int, str] = {}
    size = 0
    for key, value in members:
        entries.append((len(entries) + 1, entry := _to_entry(value)))
        keys |= {} if key is None else {len(entries): key}
        size += 1 if isinstance(entry, RecordError) else 1 + sum(map(len, entry.values()))
        if size >= _CHUNK_BYTES:
            yield Chunk(len(entries), size, entries, keys=keys)
            entries, keys, size = [], {}, 0
    yield Chunk(len(entries), size, entries, keys=keys)


def _to_entry(value: object) -> Members | RecordError:
    if value is _NOTHING_THERE:
        return NO_RECORDS
    if isinstance(value, YamlError):
        return _to_record_error(value)
    try:
        return parse_record(text) if len(text := _as_json(value)) <= MAX_RECORD_BYTES else TOO_LARGE
    except RecordError as error:
        return error.without_traceback()


def _to_record_error(error: YamlError) -> RecordError:
    if error.kind == "size":
        return RecordError("too_large", f"the record {error.problem}")
    if error.kind == "version":
        return RecordError("invalid_record", error.problem, error.position)
    return RecordError("invalid_json", f"the file is not YAML: {error.problem}", error.position)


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
