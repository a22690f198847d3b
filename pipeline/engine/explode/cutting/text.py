"""JSON text to shapes and values. A real parser has passed the text, so this only has to cut it.

No value is converted on the way: numbers stay as they were written.
"""

import numpy as np
import pyarrow as pa

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Ints, factorize_arrow, pieces, ranges, take, unpack
from pipeline.engine.explode.documents import EMPTY_CONTAINERS, Documents

_LETTER_BY_FIRST_BYTE = bytes(
    ord({'"': "s", "t": "b", "f": "b", "n": "z"}.get(chr(byte), "n")) for byte in range(256)
)
_HEAD = np.frombuffer(b"".join(EMPTY_CONTAINERS), np.uint8)


def split_text(sides: list[pa.Array]) -> Documents:
    """Arrays of JSON objects, one after the other."""
    unpacked = [unpack(side) for side in sides]
    text = np.concatenate([_HEAD, *(data for data, _ in unpacked)])
    bounds = np.cumsum(np.concatenate([[len(_HEAD)], *(np.diff(cuts) for _, cuts in unpacked)]))
    edges, backslashes = _scan(text)
    # The pieces are the two empty containers, a gap, then scalars and gaps in turn.
    cuts = np.concatenate(([0, 2, len(_HEAD)], edges, [len(text)]), dtype=np.int64)
    starts, ends = cuts[3:-1:2], cuts[4:-1:2]
    first_scalar = np.searchsorted(edges, bounds.astype(edges.dtype)) // 2
    letters = np.frombuffer(text[starts].tobytes().translate(_LETTER_BY_FIRST_BYTE), np.uint8)

    # A gap takes the first byte of the scalar after it along, to make room for the letter.
    starts += 1
    gap_pieces = np.arange(2, len(cuts) - 1, 2, dtype=np.int32)
    gaps, gap_cuts = unpack(take(pieces(text, cuts), gap_pieces))
    gaps[gap_cuts[1:-1] - 1] = letters
    shape_cuts = gap_cuts[first_scalar] + bounds - cuts[2::2][first_scalar]

    is_string = letters == ord("s")
    starts -= ~is_string
    ends -= is_string
    _unescape_in_place(text, cuts, backslashes)
    shape, shapes = factorize_arrow(pieces(gaps, shape_cuts))
    return Documents(shape, shapes, pieces(text, cuts), gap_pieces + 1, first_scalar)


def _scan(text: Bytes) -> tuple[Ints, Ints]:
    """Where each scalar value starts and ends, and where the backslashes are."""
    quotes, backslash, colon, space, bracket, comma = lexer.masks(
        text,
        lexer.is_quote,
        lexer.is_backslash,
        lambda part: part == ord(":"),
        lambda part: part <= ord(" "),
        lexer.is_bracket,
        lambda part: part == ord(","),
    )
    backslashes = lexer.positions(backslash)
    outside = ~lexer.strings(quotes, backslashes)
    between = ~((colon | comma | bracket) & outside)
    between[-1] &= 0xFF << -len(text) % 8 & 0xFF
    # Adding one to a run of set bits clears it. Read as one integer, the last byte lowest,
    # a carry from each colon so runs backwards over the whole key before it.
    carried = int.from_bytes(between.tobytes()) + (int.from_bytes((colon & outside).tobytes()) << 1)
    not_a_key = np.frombuffer(carried.to_bytes(len(between)), np.uint8)
    return lexer.positions(lexer.edges(between & not_a_key & ~(space & outside))), backslashes


def _unescape_in_place(text: Bytes, cuts: Ints, backslashes: Ints) -> None:
    """A string never grows when it is unescaped, so it fits where it stood."""
    holders = np.searchsorted(cuts, backslashes, "right") - 1
    is_new_scalar = (holders % 2 == 1) & (np.diff(holders, prepend=0) > 0)
    escaped = holders[is_new_scalar]
    data, plain_cuts = unpack(lexer.unescape(take(pieces(text, cuts), escaped)))
    lengths = np.diff(plain_cuts)
    text[ranges(cuts[escaped], lengths)] = data
    cuts[escaped + 1] = cuts[escaped] + lengths
