r"""Reads JSON Lines, and `.json` files: one record, an array or envelope, or records end to end.

All of these become one record a line. Records are found by their brackets, a block at a time. Only
white space and the gaps between records change, and the parser says whether a record is valid.

>>> b"".join(to_json_lines(iter([b'[{"a":\n"},', b'{"}, {"b": 2}]'])))
b'{"a":\r"},{"}\n {"b": 2}\n'
>>> b"".join(to_json_lines(iter([b'{"n": 2, "hosts": {"a": {}, "b": {}}}']), Envelope(("hosts",))))
b'"a": {}\n "b": {}\n'

Where brackets alone separate the records, a lost bracket or quote can merge several into one line.
So a damaged line is a reject only if it shows no sign of another record. Otherwise the run fails.
"""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, dropwhile, pairwise
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from pipeline.engine import lexer
from pipeline.engine.arrays import Bytes, Ints
from pipeline.read.files.units import (
    NO_RECORDS,
    NOT_ONE_RECORD,
    Chunk,
    Format,
    InputFile,
    Slice,
    even_starts,
    parse_lines,
    read_blocks,
    read_whole_text,
    whole_lines,
)
from pipeline.read.layout import Envelope
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.raw import Members, parse_record
from pipeline.support.errors import RecordError
from pipeline.syntax.values import MAX_PATH_BYTES, MAX_RECORD_BYTES

NO_RECORDS_LINE = b"no records\n"
"""Stands for a value that has nothing where its records should be."""

_NEWLINE, _COMMA, _ARRAY = b"\n,["
_OPENING_OF = dict(zip(b"]}", b"[{", strict=True))
_KEY = re.compile(rb'\s*+("(?:[^"\\]++|\\.)*+")\s*+:')
_HEAD_LINES = 16
_STARTS_AN_ARRAY = re.compile(rb"\s*\[\s*(\{|$)")
_TWO_INDENTED_LINES = re.compile(rb"\n[ \t]+\S.*\n[ \t]+\S")
_FIRST_KEY = rb'\{\s*"[^"\\]*"\s*:'
_RECORD_AFTER_RECORD = re.compile(rb"\}[ \t\r]*" + _FIRST_KEY)
_OBJECT_OUT_OF_PLACE = re.compile(rb"[^\s:\[,]\s*+" + _FIRST_KEY)
_INDENTED_OPENING = re.compile(rb'\{\r+[ \t]+"')
"""In what `to_json_lines` yields, a record's own line breaks are carriage returns."""


class Json(Format):
    name = "json"
    extensions: ClassVar[tuple[str, ...]] = ("json",)
    has_envelopes = True

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        file, blocks = slice_.file, read_blocks(slice_)
        if file.envelope:
            return _parse_chunks(file, to_json_lines(blocks, file.envelope), _may_hide_a_record)
        head, blocks = _look_ahead(blocks)
        if _is_jsonl(head):
            lines = map(_split_joined_records, whole_lines(blocks))
            return _parse_chunks(file, lines, lambda line: bool(_RECORD_AFTER_RECORD.search(line)))
        return _parse_chunks(file, to_json_lines(blocks), _may_hide_a_record)

    def read_whole(self, file: InputFile, wanted: WantedFields) -> Members:
        if not (text := read_whole_text(file)).strip():
            raise NOT_ONE_RECORD.without_traceback()
        return parse_record(text)


class JsonLines(Json):
    name = "jsonl"
    extensions = ("jsonl", "ndjson")

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        if slice_.file.envelope:
            return super().read(slice_, wanted)
        blocks = whole_lines(read_blocks(slice_))
        return (parse_lines(block, is_piped=slice_.file.is_piped) for block in blocks)

    def slice_starts(self, file: InputFile, count: int, workers: int) -> list[int]:
        return [0] if file.codec else even_starts(file.size, count)


def _parse_chunks(
    file: InputFile, lines: Iterator[bytes], may_hide_a_record: Callable[[bytes], bool]
) -> Iterator[Chunk]:
    """Parses one record a line, and fails if a damaged line may hold more than one."""
    read, first_damaged = 0, None
    try:
        for block in whole_lines(lines):
            keys, block = _split_off_keys(block) if file.envelope else ({}, block)
            chunk = parse_lines(block, is_piped=file.is_piped)
            texts: list[bytes] = []
            for index, (number, error) in enumerate(chunk.entries):
                if not isinstance(error, RecordError):
                    continue
                texts = texts or io.BytesIO(block).readlines()
                first_damaged = first_damaged or read + number
                if texts[number - 1] == NO_RECORDS_LINE:
                    chunk.entries[index] = number, NO_RECORDS
                elif may_hide_a_record(texts[number - 1]):
                    raise OSError(
                        f"from record {read + number} on, its records cannot be told apart:"
                        f" {error.message}"
                    )
            read += chunk.length
            yield chunk._replace(keys=keys)
    except _UnbalancedError:
        raise OSError(
            "its JSON is cut short, or a quote or a bracket in it has no partner,"
            f" at record {first_damaged or read + 1}"
        ) from None


def _look_ahead(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first few lines, however long, and all the blocks."""
    first: list[bytes] = []
    size = lines = 0
    for block in blocks:
        first.append(block)
        size, lines = size + len(block), lines + block.count(b"\n")
        if lines >= _HEAD_LINES or size > 2 * MAX_RECORD_BYTES:
            break
    return b"".join(first).removeprefix(BOM_UTF8), chain(first, blocks)


def _is_jsonl(head: bytes) -> bool:
    r"""Whether a `.json` file is JSONL, as from Spark or Athena. Its first lines may be damaged.

    >>> _is_jsonl(b'{"a": \n{"b": 1}\n{"c": 1}'), _is_jsonl(b'{"a": \n{"b": 1}\n}')
    (True, False)
    """
    if _STARTS_AN_ARRAY.match(head) or _TWO_INDENTED_LINES.search(head):
        return False
    lines = (line for line in io.BytesIO(head) if not line.isspace())
    if _is_record(next(lines, b"")):
        return True
    # Within one JSON value, an object is never followed by another, or by the end of the file.
    for line, following in pairwise(chain(lines, [b"{"])):
        if not (line.startswith(b"{") and following.startswith(b"{")):
            break
        if _is_record(line):
            return True
    return False


def _split_joined_records(block: bytes) -> bytes:
    """Splits lines that hold several records, as Firehose ends only some records with a break."""
    if not _RECORD_AFTER_RECORD.search(block):
        return block
    lines = []
    for line in io.BytesIO(block):
        may_be_several = len(line) <= MAX_RECORD_BYTES and line.lstrip().startswith(b"{")
        records = b"".join(to_json_lines(iter([line.strip()]))) if may_be_several else line
        lines.append(records if all(map(_is_record, io.BytesIO(records))) else line)
    return b"".join(lines)


def _may_hide_a_record(piece: bytes) -> bool:
    """Looks for the start of a second record. Quotes are no guide, as one may be missing.

    >>> _may_hide_a_record(b'{"id": 1, "a": {"b": tr')
    False
    >>> _may_hide_a_record(b'{"id": 1, "a": {"id": 2}')
    True
    """
    piece = piece.strip()
    if opening := _INDENTED_OPENING.match(piece):
        # An object within the record is indented further.
        return piece.find(opening[0], 1) > 0 or b"\r{" in piece
    if _OBJECT_OUT_OF_PLACE.search(piece):
        return True
    # After `:`, `,` or `[`, a last record looks like a value. But it starts as this one does.
    opening = re.match(_FIRST_KEY, piece)
    is_whole = len(piece) <= MAX_RECORD_BYTES
    return bool(opening and is_whole and piece.endswith(b"}") and piece.find(opening[0], 1) > 0)


def _is_record(line: bytes) -> bool:
    try:
        parse_record(line)
    except RecordError:
        return False
    return True


class _UnbalancedError(Exception):
    """A bracket or a quote has no partner, so the records after it cannot be told apart."""


class _MarkedBlock(NamedTuple):
    text: Bytes
    """The block with CR for each LF. A CR is also white space, and as wrong in a string."""
    marks: Ints
    """The positions of the brackets and commas that are in no string."""
    steps: Ints
    """For each mark: 1 if it opens, -1 if it closes, and 0 for a comma."""
    depths: Ints
    """How many brackets are open after each mark."""


def to_json_lines(blocks: Iterator[bytes], envelope: Envelope | None = None) -> Iterator[bytes]:
    """Gives each record a line. With no envelope, the text is an array, or records end to end."""
    stripped = (block.removeprefix(BOM_UTF8) for block in blocks)
    first = next(dropwhile(lambda block: not block.strip(), stripped), b"")
    marked, is_array = _find_marks(chain([first], blocks)), first.lstrip().startswith(b"[")
    if envelope or is_array:
        yield from _Unwrapper(envelope or Envelope(()), is_array=is_array).lines(marked)
        return
    for text, marks, steps, depths in marked:
        yield np.insert(text, marks[(steps < 0) & (depths == 0)] + 1, _NEWLINE).tobytes()


def _split_off_keys(lines: bytes) -> tuple[dict[int, str], bytes]:
    """Takes the keys off the lines that were members of an object. Returns them by line number."""
    keys, values = {}, []
    for number, line in enumerate(io.BytesIO(lines), start=1):
        if key := _KEY.match(line):
            with suppress(ValueError):
                keys[number] = msgspec.json.decode(key[1])
                # With no value after it, it must not pass for a blank line.
                line = line if line[key.end() :].isspace() else line[key.end() :]
        values.append(line)
    return keys, b"".join(values) if keys else lines


def _find_marks(blocks: Iterator[bytes]) -> Iterator[_MarkedBlock]:
    depth, context = 0, b""
    for block in filter(None, blocks):
        # The context reopens a string or an escape that the block before left open,
        # and the two last bytes show whether this one does.
        padded = np.frombuffer(context + block.replace(b"\n", b"\r") + b'" ', np.uint8)
        quotes, backslash = lexer.build_masks(padded, lexer.is_quote, lexer.is_backslash)
        in_string = lexer.find_strings(quotes, lexer.positions(backslash))
        is_inside = np.unpackbits(in_string, count=len(padded)).view(np.bool_)
        text, is_outside = padded[len(context) : -2], ~is_inside[len(context) : -2]
        context = (b'"\\' if is_inside[-1] else b'"') if is_inside[-3] else b""
        # Setting this bit turns square brackets into braces.
        opens, closes = ((text | 0x20) == brace for brace in b"{}")
        marks = np.flatnonzero((opens | closes | (text == _COMMA)) & is_outside)
        steps = opens[marks].view(np.int8) - closes[marks].view(np.int8)
        depths = depth + np.cumsum(steps)
        depth = int(depths[-1]) if len(depths) else depth
        yield _MarkedBlock(text, marks, steps, depths)


@dataclass
class _Container:
    bracket: int
    leads_to_records: bool
    commas: int = 0


class _Unwrapper:
    """Cuts the records out of an envelope. Python walks its few marks, and NumPy the rest."""

    def __init__(self, envelope: Envelope, *, is_array: bool) -> None:
        self._envelope = envelope
        self._envelope_depth = int(is_array and envelope.is_in_each_element)
        """How many brackets are open between two envelopes."""
        self._record_depth = self._envelope_depth + len(envelope.pointer) + 1
        """How many brackets are open between two records."""
        self._open: list[_Container] = []
        self._gap = b""
        """The text since the last mark. Before an opening bracket, this is the container's key."""
        self._envelope_text: bytearray | None = None
        """The envelope's text so far. It is dropped once the envelope's records are found."""

    def lines(self, blocks: Iterator[_MarkedBlock]) -> Iterator[bytes]:
        for block in blocks:
            pieces: list[bytes] = []
            try:
                pieces.extend(self._pieces(block))
            finally:
                # The records before an error are yielded too, as their count shows where it is.
                yield b"".join(pieces)
        if self._open:
            raise _UnbalancedError
        yield self._stray_text()

    def _pieces(self, block: _MarkedBlock) -> Iterator[bytes]:
        text, separated = block.text.tobytes(), block.text.copy()
        separated[block.marks[(block.steps == 0) & (block.depths == self._record_depth)]] = _NEWLINE
        start = 0
        for stop in [
            *block.marks[block.depths - (block.steps > 0) < self._record_depth].tolist(),
            None,
        ]:
            if len(self._open) == self._record_depth and self._open[-1].leads_to_records:
                yield separated[start:stop].tobytes() + (b"" if stop is None else b"\n")
            else:
                self._gap = (self._gap + text[start:stop]).lstrip()[: 2 * MAX_PATH_BYTES]
            end = len(text) if stop is None else stop + 1
            if self._envelope_text is not None and len(self._envelope_text) <= MAX_RECORD_BYTES:
                self._envelope_text += text[start:end]
            if stop is not None:
                yield from self._handle_mark(text[stop])
            start = end

    def _handle_mark(self, mark: int) -> Iterator[bytes]:
        if len(self._open) <= self._envelope_depth:
            yield self._stray_text()
        gap, self._gap = self._gap, b""
        if mark in _OPENING_OF:
            if not self._open or self._open.pop().bracket != _OPENING_OF[mark]:
                raise _UnbalancedError
            if len(self._open) == self._envelope_depth and self._envelope_text is not None:
                yield (
                    bytes(self._envelope_text) + b"\n"
                    if self._envelope.is_optional
                    else NO_RECORDS_LINE
                )
                self._envelope_text = None
        elif mark != _COMMA:
            if len(self._open) == self._envelope_depth:
                self._envelope_text = bytearray([mark])
            self._open.append(_Container(mark, self._leads_to_records(gap)))
            if len(self._open) == self._record_depth and self._open[-1].leads_to_records:
                self._envelope_text = None
        elif self._open:
            self._open[-1].commas += 1

    def _stray_text(self) -> bytes:
        """Returns text between two values as a bad record. With a quote, it may be many records."""
        if b'"' in self._gap:
            raise _UnbalancedError
        return self._gap and self._gap + b"\n"

    def _leads_to_records(self, gap: bytes) -> bool:
        """Whether the container that opens after this gap is the next on the way to the records."""
        if len(self._open) <= self._envelope_depth:
            return True
        parent, step = (
            self._open[-1],
            self._envelope.pointer[len(self._open) - self._envelope_depth - 1],
        )
        if parent.bracket == _ARRAY:
            return parent.leads_to_records and str(parent.commas) == step
        return parent.leads_to_records and _split_off_keys(gap + b"{}")[0].get(1) == step
