"""Rewrites a `.json` file as one record a line, as it streams by.

Only the gaps between records change. Whether a record is valid is for the parser to say.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, dropwhile

import numpy as np

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Flags
from pipeline.base.errors import RecordError
from pipeline.read.records.raw import parse_record

_NEWLINE = ord("\n")


def as_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    stripped = (block.removeprefix(BOM_UTF8) for block in blocks)
    first = next(dropwhile(lambda block: not block.strip(), stripped), b"")
    is_array = first.lstrip().startswith(b"[")
    blocks = chain([first], blocks)
    if not is_array and _starts_with_a_record(first):
        yield from blocks
        return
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
    if is_array and depth:
        raise OSError("its JSON array is cut short, or a quote or a bracket in it has no partner")


def _starts_with_a_record(block: bytes) -> bool:
    """Spark and Athena write JSONL and call it `.json`."""
    try:
        parse_record(block.lstrip().partition(b"\n")[0])
    except RecordError:
        return False
    return True


def _break_up(text: Bytes, is_outside: Flags, depth: int, is_array: bool) -> tuple[bytes, int]:
    opens, closes = (
        ((text | 0x20) == ord("{")) & is_outside,
        ((text | 0x20) == ord("}")) & is_outside,
    )
    marks = np.flatnonzero(opens | closes | ((text == ord(",")) & is_outside))
    opens, closes = opens[marks], closes[marks]
    depths = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8))
    # A tab is white space where a line feed is, and just as wrong inside a string.
    lines = np.where(text == _NEWLINE, np.uint8(ord("\t")), text)
    ends = marks[closes & (depths == 0)]
    if is_array:
        lines[marks[opens & (depths == 1) & (text[marks] == ord("["))]] = ord(" ")
        lines[marks[~opens & ~closes & (depths == 1)]] = _NEWLINE
        lines[ends[text[ends] == ord("]")]] = _NEWLINE
    else:
        lines = np.insert(lines, ends + 1, _NEWLINE)
    return lines.tobytes(), int(depths[-1]) if len(depths) else depth
