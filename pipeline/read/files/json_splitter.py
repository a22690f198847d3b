r"""Rewrites an array of records, or records one after another, as one record a line.

Only white space and the gaps between records change. Whether a record is valid is for the parser
to say.

>>> b"".join(as_lines(iter([b'[{"a":\n"},', b'{"}, {"b": 2}]'])))
b' {"a":\r"},{"}\n {"b": 2}\n'
"""

from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, dropwhile

import numpy as np

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Flags

_NEWLINE = ord("\n")


class UnbalancedError(Exception):
    """The text is an array that does not close where the text ends."""


def as_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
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
