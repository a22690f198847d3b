"""A `.json` file: one record, an array of records, records one after another, or JSONL.

Where brackets alone part the records, a lost bracket or quote can make one piece of several. So a
damaged piece is a reject only if it shows no sign of another record. Otherwise the run fails.
"""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, pairwise

import numpy as np

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Flags
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.text import chunks_of_lines, one_record, read_blocks, whole_lines
from pipeline.read.files.units import Chunk, Format, InputFile, Slice
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.raw import Members, parse_record

_LINES_LOOKED_AT = 16
_STARTS_AN_ARRAY = re.compile(rb"\s*\[\s*(\{|$)")
_TWO_INDENTED_LINES = re.compile(rb"\n[ \t]+\S.*\n[ \t]+\S")
_FIRST_KEY = rb'\{\s*"[^"\\]*"\s*:'
_RECORD_AFTER_RECORD = re.compile(rb"\}[ \t\r]*" + _FIRST_KEY)
_OBJECT_OUT_OF_PLACE = re.compile(rb"[^\s:\[,]\s*+" + _FIRST_KEY)
# In what `as_lines` yields, a record's own line breaks are carriage returns.
_INDENTED_OPENING = re.compile(rb'\{\r+[ \t]+"')
_NEWLINE = ord("\n")


class Json(Format):
    name = "json"
    extensions = ("json",)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        head, blocks = _look_ahead(read_blocks(slice_))
        if _is_jsonl(head):
            lines = map(_one_record_a_line, whole_lines(blocks))
            return _guarded(
                slice_.file, lines, lambda line: bool(_RECORD_AFTER_RECORD.search(line))
            )
        return _guarded(slice_.file, as_lines(blocks), _may_hide_a_record)

    def read_whole(self, file: InputFile, wanted: Wanted) -> Members:
        return one_record(file)


def _guarded(
    file: InputFile, lines: Iterator[bytes], may_hide_a_record: Callable[[bytes], bool]
) -> Iterator[Chunk]:
    read, first_damaged = 0, None

    def on_damage(number: int, text: bytes, fault: RecordError) -> None:
        nonlocal first_damaged
        first_damaged = first_damaged or read + number
        if may_hide_a_record(text):
            raise OSError(
                f"from record {read + number} on, its records cannot be told apart: {fault.message}"
            )

    try:
        for chunk in chunks_of_lines(lines, on_damage, is_piped=file.is_piped):
            read += chunk.length
            yield chunk
    except UnbalancedError:
        raise OSError(
            "its JSON array is cut short, or a quote or a bracket in it has no partner,"
            f" at record {first_damaged or read + 1}"
        ) from None


def _look_ahead(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first few lines, however long, and all the blocks."""
    first: list[bytes] = []
    size = lines = 0
    for block in blocks:
        first.append(block)
        size, lines = size + len(block), lines + block.count(b"\n")
        if lines >= _LINES_LOOKED_AT or size > 2 * MAX_RECORD_BYTES:
            break
    return b"".join(first).removeprefix(BOM_UTF8), chain(first, blocks)


def _is_jsonl(head: bytes) -> bool:
    r"""Spark and Athena write JSONL and call it `.json`. Its first lines may be damaged.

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


def _one_record_a_line(block: bytes) -> bytes:
    """Firehose ends some records with a line break and others with nothing, as they were sent."""
    if not _RECORD_AFTER_RECORD.search(block):
        return block
    lines = []
    for line in io.BytesIO(block):
        may_be_several = len(line) <= MAX_RECORD_BYTES and line.lstrip().startswith(b"{")
        records = b"".join(as_lines(iter([line.strip()]))) if may_be_several else line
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


class UnbalancedError(Exception):
    """The text is an array that does not close where the text ends."""


def as_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    r"""Rewrites an array of records, or records one after another, as one record a line.

    Only white space and the gaps between records change. The parser says whether one is valid.

    >>> b"".join(as_lines(iter([b'[{"a":\n"},', b'{"}, {"b": 2}]'])))
    b' {"a":\r"},{"}\n {"b": 2}\n'
    """
    stripped = (block.removeprefix(BOM_UTF8) for block in blocks)
    first = next(dropwhile(lambda block: not block.strip(), stripped), b"")
    is_array = first.lstrip().startswith(b"[")
    blocks = chain([first], blocks)
    depth, context = 0, b""
    for block in filter(None, blocks):
        # The context reopens a string or an escape that the block before left open,
        # and the two last bytes show whether this one does.
        text = np.frombuffer(context + block + b'" ', np.uint8)
        quotes, backslash = lexer.masks(text, lexer.is_quote, lexer.is_backslash)
        in_string = lexer.strings(quotes, lexer.positions(backslash))
        is_inside = np.unpackbits(in_string, count=len(text)).view(np.bool_)
        content = slice(len(context), -2)
        lines, depth = _break_up(text[content], ~is_inside[content], depth, is_array)
        context = (b'"\\' if is_inside[-1] else b'"') if is_inside[-3] else b""
        yield lines
    if is_array and (depth or context):
        raise UnbalancedError


def _break_up(text: Bytes, is_outside: Flags, depth: int, is_array: bool) -> tuple[bytes, int]:
    """Returns one block as lines, and the depth of brackets at its end."""
    # Setting this bit turns square brackets into braces.
    opens = ((text | 0x20) == ord("{")) & is_outside
    closes = ((text | 0x20) == ord("}")) & is_outside
    marks = np.flatnonzero(opens | closes | ((text == ord(",")) & is_outside))
    opens, closes = opens[marks], closes[marks]
    depths = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8))
    # A carriage return is white space where a line feed is, and just as wrong inside a string.
    lines = np.where(text == _NEWLINE, np.uint8(ord("\r")), text)
    ends = marks[closes & (depths == 0)]
    if is_array:
        lines[marks[opens & (depths == 1) & (text[marks] == ord("["))]] = ord(" ")
        lines[marks[~opens & ~closes & (depths == 1)]] = _NEWLINE
        lines[ends[text[ends] == ord("]")]] = _NEWLINE
    else:
        lines = np.insert(lines, ends + 1, _NEWLINE)
    return lines.tobytes(), int(depths[-1]) if len(depths) else depth
