r"""Cuts JSON text into shapes and values. A real parser has passed the text, so none is checked.

The text is scalars with gaps between them. The scalars are the values, and stay where they are, so
numbers stay as they were written. The gaps, joined by one letter for each scalar, are the shapes.

    text     {"rpm": 9e2, "tags": ["a\n"]}
    gaps     {"rpm":    , "tags": [     ]}
    shape    {"rpm": n, "tags": [s]}

>>> target = pa.array([rb'{"rpm": 9e2, "tags": ["a\n"]}'], pa.large_binary())
>>> documents = cut_text(target, pa.array([b"{}"], pa.large_binary()))
>>> documents.shapes.to_pylist()
[b'{"rpm": n, "tags": [s]}', b'{}']
>>> documents.values(document=np.array([0, 0]), slot=np.array([0, 1])).to_pylist()
['9e2', 'a\n']
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import (
    Bytes,
    Flags,
    Ints,
    encode_arrow,
    pieces,
    ranges,
    take,
    unpack,
)
from pipeline.base.vocabulary import EMPTY_DOCUMENT, GAP
from pipeline.engine.explode.documents import EMPTY_CONTAINERS, Documents

_LETTERS = {'"': "s", "t": "b", "f": "b", "n": "z", GAP: GAP}
_LETTER_BY_FIRST_BYTE = bytes(ord(_LETTERS.get(chr(byte), "n")) for byte in range(256))
_HEAD = np.frombuffer(b"".join(EMPTY_CONTAINERS), np.uint8)
_HEAD_CUTS = [0, len(EMPTY_CONTAINERS[0]), len(_HEAD)]
_GAP_STARTS, _SCALAR_STARTS, _SCALAR_ENDS = slice(2, -1, 2), slice(3, -1, 2), slice(4, -1, 2)
"""Which of the cuts are which."""


def cut_text(target: pa.Array, observed: pa.Array) -> Documents:
    text, document_cuts = _end_to_end(target, observed)
    scalar_edges, backslashes = _find_scalars(text)
    first_scalar = np.searchsorted(scalar_edges, document_cuts.astype(scalar_edges.dtype)) // 2

    # Pieces 0 and 1 are the empty containers. Then even pieces are gaps, and odd ones scalars.
    cuts = np.concatenate((_HEAD_CUTS, scalar_edges, [len(text)]), dtype=np.int64)
    gap_pieces = np.arange(2, len(cuts) - 1, 2, dtype=np.int32)
    first_bytes = text[cuts[_SCALAR_STARTS]].tobytes()
    letters = np.frombuffer(first_bytes.translate(_LETTER_BY_FIRST_BYTE), np.uint8)

    # Each gap borrows the first byte of the next scalar, and its copy gets the letter there:
    #   {"a": 9|e2|, "b": "|x"|}   gives   {"a": n, "b": s}
    cuts[_SCALAR_STARTS] += 1
    shape_text, gap_cuts = unpack(take(pieces(text, cuts), gap_pieces))
    shape_text[gap_cuts[1:-1] - 1] = letters
    # A document starts in the gap before its first scalar, and its shape as far into the copy.
    into_gap = document_cuts - cuts[_GAP_STARTS][first_scalar]
    shape, shapes = encode_arrow(pieces(shape_text, gap_cuts[first_scalar] + into_gap))

    # A string leaves its opening quote there and drops the closing one. Others get their byte back:
    #   {"a": |9e2|, "b": "|x|"}
    is_string = letters == ord("s")
    cuts[_SCALAR_STARTS] -= (~is_string).astype(np.int8)
    cuts[_SCALAR_ENDS] -= is_string.astype(np.int8)
    if len(backslashes):
        _unescape_in_place(text, cuts, backslashes)
    return Documents(shape, shapes, pieces(text, cuts), gap_pieces + 1, first_scalar)


def count_leaves(documents: pa.Array) -> Ints:
    """Between any two leaves stands one comma. A document with no members counts as none.

    >>> count_leaves(pa.array([b'{"a": "x,y", "b": [[], 1]}', b"{}"], pa.large_binary())).tolist()
    [3, 0]
    """
    text, cuts = _end_to_end(documents)
    quotes, backslash, comma = lexer.masks(text, lexer.is_quote, lexer.is_backslash, _is_comma)
    commas = lexer.positions(comma & ~lexer.strings(quotes, lexer.positions(backslash)))
    has_members = ~np.asarray(pc.match_substring_regex(documents, EMPTY_DOCUMENT))
    leaves: Ints = np.diff(np.searchsorted(commas, cuts)) + has_members
    return leaves


def _is_comma(text: Bytes) -> Flags:
    return np.equal(text, ord(","))


def _end_to_end(*sides: pa.Array) -> tuple[Bytes, Ints]:
    """Returns a copy of all the text, after `_HEAD`, and the cuts between its documents."""
    texts, cuts = zip(*map(unpack, sides), strict=True)
    lengths = np.concatenate([[len(_HEAD)], *map(np.diff, cuts)])
    return np.concatenate([_HEAD, *texts]), np.cumsum(lengths)


def _find_scalars(text: Bytes) -> tuple[Ints, Ints]:
    """Returns the start and the end of each scalar in turn, and the positions of the backslashes.

    >>> _find_scalars(np.frombuffer(b'{"a": 10, "b": "x:y"}', np.uint8))[0].tolist()
    [6, 8, 15, 20]
    """
    quotes, backslash, colon, space, bracket, comma = lexer.masks(
        text,
        lexer.is_quote,
        lexer.is_backslash,
        lambda part: part == ord(":"),
        lambda part: part <= ord(" "),
        lexer.is_bracket,
        _is_comma,
    )
    backslashes = lexer.positions(backslash)
    outside_strings = ~lexer.strings(quotes, backslashes)
    keys_and_scalars = ~((colon | comma | bracket) & outside_strings)
    padding_bits = -len(text) % 8
    keys_and_scalars[-1] &= (0xFF << padding_bits) & 0xFF
    scalars = _without_keys(keys_and_scalars, colon & outside_strings)
    return lexer.positions(lexer.edges(scalars & ~(space & outside_strings))), backslashes


def _without_keys(runs: Bytes, colons: Bytes) -> Bytes:
    """Clears each run of set bits that ends at a colon.

    A mask is read as one long integer, in which earlier text is higher. Adding one to a run of ones
    carries through all of it, and leaves zeros:

    >>> runs, colons = np.array([0b0111_0110], np.uint8), np.array([0b0000_1000], np.uint8)
    >>> f"{_without_keys(runs, colons)[0]:08b}"
    '00000110'
    """
    words, ends = lexer.as_words(runs), lexer.as_words(colons)
    total = words + (ends << 1 | np.append(ends[1:] >> 63, np.uint64(0)))
    # What overflows is carried into the word before, and on through all of a very long key.
    overflows = np.flatnonzero(total < words)
    while len(overflows):
        total[overflows - 1] += np.uint64(1)
        overflows = overflows[total[overflows - 1] == 0] - 1
    return runs & lexer.as_mask(total, len(runs))


def _unescape_in_place(text: Bytes, cuts: Ints, backslashes: Ints) -> None:
    """A string never grows when it is unescaped, so it fits where it stood."""
    piece = np.searchsorted(cuts, backslashes, "right") - 1
    is_first_in_a_scalar = (piece % 2 == 1) & (np.diff(piece, prepend=0) > 0)
    escaped = piece[is_first_in_a_scalar]
    plain, plain_cuts = unpack(lexer.unescape(take(pieces(text, cuts), escaped)))
    lengths = np.diff(plain_cuts)
    text[ranges(cuts[escaped], lengths)] = plain
    cuts[escaped + 1] = cuts[escaped] + lengths
