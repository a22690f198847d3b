"""JSON text to shapes and values. A real parser has passed the text, so this only has to cut it.

No value is converted on the way: numbers stay as they were written.
"""

import numpy as np
import pyarrow as pa

from pipeline.codes import Bytes, Ints, pieces, ranges, unpack
from pipeline.explode.documents import EMPTY_CONTAINERS, Documents
from pipeline.lexer import backslashes_in, packed_strings, unescape

_LETTER_BY_FIRST_BYTE = bytes(
    ord({'"': "s", "t": "b", "f": "b", "n": "z"}.get(chr(byte), "n")) for byte in range(256)
)
_HEAD = np.frombuffer(b"".join(EMPTY_CONTAINERS), np.uint8)
_CACHED_BYTES = 1 << 18


def split_text(sides: list[pa.Array]) -> Documents:
    """Arrays of JSON objects, one after the other."""
    unpacked = [unpack(side) for side in sides]
    text = np.concatenate([_HEAD, *(data for data, _ in unpacked)])
    sizes = np.concatenate([[len(_HEAD)], *(np.diff(cuts) for _, cuts in unpacked)])
    bounds = np.cumsum(sizes)
    backslashes = backslashes_in(text)
    # The pieces are the two empty containers, a gap, then scalars and gaps in turn.
    cuts = np.concatenate(([0, 2, len(_HEAD)], _scalar_edges(text, backslashes), [len(text)]))
    starts, ends = cuts[3:-1:2], cuts[4:-1:2]
    first_scalar = np.append(0, np.searchsorted(cuts, bounds[1:]) // 2 - 1)
    letters = np.frombuffer(text[starts].tobytes().translate(_LETTER_BY_FIRST_BYTE), np.uint8)

    # A gap takes the first byte of the scalar after it along, to make room for the letter.
    starts += 1
    gaps, gap_cuts = unpack(pieces(text, cuts).take(np.arange(2, len(cuts) - 1, 2)))
    gaps[gap_cuts[1:-1] - 1] = letters
    shape_cuts = gap_cuts[first_scalar] + bounds - cuts[2::2][first_scalar]

    is_string = letters == ord("s")
    starts -= ~is_string
    ends -= is_string
    _unescape_in_place(text, cuts, backslashes)
    return Documents(
        shapes=pieces(gaps, shape_cuts),
        pool=pieces(text, cuts),
        scalars=np.arange(3, len(cuts), 2, dtype=np.int32),
        first_scalar=first_scalar,
    )


def _scalar_edges(text: Bytes, backslashes: Ints) -> Ints:
    """Where each scalar value starts and ends. All masks here hold one bit a byte."""
    outside = ~packed_strings(text, backslashes)
    colon, space, punctuation = _byte_classes(text) & outside
    between = ~(colon | punctuation)
    between[-1] &= 0xFF << -len(text) % 8 & 0xFF
    # Adding one to a run of set bits clears it. Read as one integer, the last byte lowest,
    # a carry from each colon so runs backwards over the whole key before it.
    carried = int.from_bytes(between.tobytes()) + (int.from_bytes(colon.tobytes()) << 1)
    scalar = np.frombuffer(carried.to_bytes(len(between)), np.uint8) & between & ~space
    edge = scalar ^ (scalar >> 1)
    edge[1:] ^= scalar[:-1] * np.uint8(0x80)
    return np.flatnonzero(np.unpackbits(edge).view(np.bool_))


def _byte_classes(text: Bytes) -> Bytes:
    """Colons, white space, and commas and brackets. Right outside strings only."""
    classes = np.empty((3, -(-len(text) // 8)), np.uint8)
    for start in range(0, len(text), _CACHED_BYTES):
        part = text[start : start + _CACHED_BYTES]
        colon, space, punctuation = classes[:, start // 8 : (start + _CACHED_BYTES) // 8]
        colon[:] = np.packbits(part == ord(":"))
        space[:] = np.packbits(part <= ord(" "))
        # With the case bit set, only the four brackets lie past "z".
        punctuation[:] = np.packbits((part | 0x20) > ord("z")) | np.packbits(part == ord(","))
    return classes


def _unescape_in_place(text: Bytes, cuts: Ints, backslashes: Ints) -> None:
    """A string never grows when it is unescaped, so it fits where it stood."""
    holders = np.searchsorted(cuts, backslashes, "right") - 1
    is_new_scalar = (holders % 2 == 1) & (np.diff(holders, prepend=0) > 0)
    escaped = holders[is_new_scalar]
    data, plain_cuts = unpack(unescape(pieces(text, cuts).take(escaped)))
    lengths = np.diff(plain_cuts)
    text[ranges(cuts[escaped], lengths)] = data
    cuts[escaped + 1] = cuts[escaped] + lengths
