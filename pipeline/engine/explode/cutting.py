"""Cuts documents into shapes and values, and shapes into tokens.

This is the engine's only work on single bytes and bits. A real parser has accepted the text, so
nothing here validates it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine import columns, lexer
from pipeline.engine.arrays import (
    Bools,
    Bytes,
    Ints,
    bytes_and_offsets,
    concat_ranges,
    encode,
    encode_arrow,
    encode_runs,
    encode_together,
    encode_with_examples,
    offsets_of,
    slice_bytes,
    take_unchecked,
)
from pipeline.engine.explode.documents import EMPTY_CONTAINERS, LETTERS, Documents
from pipeline.engine.frames import GAP
from pipeline.syntax.values import EMPTY_DOCUMENT, JsonType

_LETTERS = {'"': "s", "t": "b", "f": "b", "n": "z", GAP: GAP}
_LETTER_BY_FIRST_BYTE = bytes(ord(_LETTERS.get(chr(byte), "n")) for byte in range(256))
_HEAD = np.frombuffer(b"".join(EMPTY_CONTAINERS), np.uint8)
_HEAD_CUTS = [0, len(EMPTY_CONTAINERS[0]), len(_HEAD)]
_GAP_STARTS, _SCALAR_STARTS, _SCALAR_ENDS = slice(2, -1, 2), slice(3, -1, 2), slice(4, -1, 2)
"""Where the edges of the gaps and the scalars stand among the `cuts` of `cut_text`."""


def cut_documents(target: pa.Array, observed: pa.Array) -> Documents:
    """Cuts both sides, which are either JSON text in large binaries, or Arrow structs or maps.

    Targets that many pairs share come as a dictionary of text, and each is cut once.
    """
    if not pa.types.is_dictionary(target.type):
        return (cut_text if target.type == pa.large_binary() else _cut_structs)(target, observed)
    codes, used = encode(target.indices.to_numpy())
    distinct = cut_text(target.dictionary.take(used), observed)
    document = np.concatenate([codes, np.arange(len(observed)) + len(used)])
    return replace(
        distinct, shape=distinct.shape[document], first_scalar=distinct.first_scalar[document]
    )


def cut_text(target: pa.Array, observed: pa.Array) -> Documents:
    r"""Cuts JSON text, which is scalars with gaps between them.

    The scalars are the values, and stay where they are, so numbers stay as they were written. The
    gaps, joined by one letter for each scalar, are the shapes.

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
    text, document_cuts = _concat_texts(target, observed)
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
    shape_text, gap_cuts = bytes_and_offsets(take_unchecked(slice_bytes(text, cuts), gap_pieces))
    shape_text[gap_cuts[1:-1] - 1] = letters
    # A document starts in the gap before its first scalar, and its shape as far into the copy.
    into_gap = document_cuts - cuts[_GAP_STARTS][first_scalar]
    shape, shapes = encode_arrow(slice_bytes(shape_text, gap_cuts[first_scalar] + into_gap))

    # A string leaves its opening quote there and drops the closing one. Others get their byte back:
    #   {"a": |9e2|, "b": "|x|"}
    is_string = letters == ord("s")
    cuts[_SCALAR_STARTS] -= (~is_string).astype(np.int8)
    cuts[_SCALAR_ENDS] -= is_string.astype(np.int8)
    if len(backslashes):
        _unescape_in_place(text, cuts, backslashes)
    return Documents(shape, shapes, slice_bytes(text, cuts), gap_pieces + 1, first_scalar)


def count_leaves(documents: pa.Array) -> Ints:
    """Counts each document's leaves by the commas between them. An empty document has none.

    >>> count_leaves(pa.array([b'{"a": "x,y", "b": [[], 1]}', b"{}"], pa.large_binary())).tolist()
    [3, 0]
    """
    text, cuts = _concat_texts(documents)
    quotes, backslash, comma = lexer.build_masks(
        text, lexer.is_quote, lexer.is_backslash, _is_comma
    )
    commas = lexer.positions(comma & ~lexer.find_strings(quotes, lexer.positions(backslash)))
    has_members = ~np.asarray(pc.match_substring_regex(documents, EMPTY_DOCUMENT))
    leaves: Ints = np.diff(np.searchsorted(commas, cuts)) + has_members
    return leaves


def _is_comma(text: Bytes) -> Bools:
    return np.equal(text, ord(","))


def _concat_texts(*sides: pa.Array) -> tuple[Bytes, Ints]:
    """Returns a copy of all the text, after `_HEAD`, and the cuts between its documents."""
    texts, cuts = zip(*map(bytes_and_offsets, sides), strict=True)
    lengths = np.concatenate([[len(_HEAD)], *map(np.diff, cuts)])
    return np.concatenate([_HEAD, *texts]), np.cumsum(lengths)


def _find_scalars(text: Bytes) -> tuple[Ints, Ints]:
    """Returns the start and the end of each scalar in turn, and the positions of the backslashes.

    >>> _find_scalars(np.frombuffer(b'{"a": 10, "b": "x:y"}', np.uint8))[0].tolist()
    [6, 8, 15, 20]
    """
    quotes, backslash, colon, space, bracket, comma = lexer.build_masks(
        text,
        lexer.is_quote,
        lexer.is_backslash,
        lambda window: window == ord(":"),
        lambda window: window <= ord(" "),
        lexer.is_bracket,
        _is_comma,
    )
    backslashes = lexer.positions(backslash)
    outside_strings = ~lexer.find_strings(quotes, backslashes)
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
    """Unescapes the strings within the text. A string never grows, so it fits where it stood."""
    piece = np.searchsorted(cuts, backslashes, "right") - 1
    is_first_in_a_scalar = (piece % 2 == 1) & (np.diff(piece, prepend=0) > 0)
    escaped = piece[is_first_in_a_scalar]
    unescaped, unescaped_cuts = bytes_and_offsets(
        lexer.unescape(take_unchecked(slice_bytes(text, cuts), escaped))
    )
    lengths = np.diff(unescaped_cuts)
    text[concat_ranges(cuts[escaped], lengths)] = unescaped
    cuts[escaped + 1] = cuts[escaped] + lengths


_ABSENT = ""
"""The shape of a null row. A struct leaves such a field out, and a list or a map has a null."""
_NULL = chr(LETTERS[JsonType.NULL])
_NULL_IN_POOL = len(EMPTY_CONTAINERS)


class _CutColumn(NamedTuple):
    """The shapes of a column, or of a field or the elements of a column."""

    shape: Ints
    """For each row, a position in `shapes`."""
    shapes: list[str]
    scalar_counts: Ints
    """How many scalars each row holds."""
    fill: Callable[[Ints, Ints], None]
    """Fills in `Documents.scalars`. It takes that array, and where each row starts in it."""


class _ValuePool:
    """Collects the text of every value."""

    def __init__(self) -> None:
        self.texts = [pa.array([*EMPTY_CONTAINERS, "null"], columns.TEXT)]
        self._size = len(self.texts[0])

    def add(self, texts: pa.Array) -> np.int32:
        """Appends the texts, and returns the position of the first."""
        self.texts.append(texts)
        self._size += len(texts)
        return np.int32(self._size - len(texts))


def _cut_structs(target_side: pa.Array, observed_side: pa.Array) -> Documents:
    """Cuts Arrow structs and maps, without a detour through JSON text.

    It walks the columns twice. Going up from the scalars, each column works out its rows' shapes
    and how many scalars each row holds. Going down, each column learns at which slot its rows
    start.

    >>> side = pa.array([{"rpm": 900, "tags": ["a", None]}, {"rpm": None, "tags": []}])
    >>> documents = _cut_structs(side, side)
    >>> documents.shapes.take(documents.shape[:2]).to_pylist()
    [b'{"rpm":n,"tags":[s,z]}', b'{"tags":[]}']
    >>> documents.values(document=np.array([0, 0, 0]), slot=np.array([0, 1, 2])).to_pylist()
    ['900', 'a', 'null']
    """
    pool, pairs = _ValuePool(), len(target_side)
    target, observed = _cut_column(target_side, pool), _cut_column(observed_side, pool)
    first_scalar = offsets_of(np.concatenate([target.scalar_counts, observed.scalar_counts]))
    # A slot that no column fills is a null in a list or a map.
    scalars = np.full(first_scalar[-1] + 1, _NULL_IN_POOL, np.int32)
    target.fill(scalars, first_scalar[:pairs])
    observed.fill(scalars, first_scalar[pairs:-1])
    return Documents(
        shape=np.concatenate([target.shape, observed.shape + np.int32(len(target.shapes))]),
        shapes=pa.array(target.shapes + observed.shapes, pa.large_binary()),
        pool=pa.concat_arrays(pool.texts),
        scalars=scalars,
        first_scalar=first_scalar,
    )


def _cut_column(array: pa.Array, pool: _ValuePool) -> _CutColumn:
    array = columns.decode_dictionary(array)
    if pa.types.is_struct(array.type):
        return _cut_struct_column(array, pool)
    if columns.is_list(array.type):
        return _cut_list_column(array, pool)
    return _cut_scalar_column(array, pool)


def _cut_scalar_column(array: pa.Array, pool: _ValuePool) -> _CutColumn:
    is_valid = _validity(array)
    valid_rows = np.flatnonzero(is_valid) if array.null_count else slice(None)
    if pa.types.is_floating(array.type) or not pa.types.is_primitive(array.type):
        code: Ints = np.arange(len(array), dtype=np.int32)
    else:
        # These repeat, and looking one up costs less than writing it as text.
        code, array = encode_arrow(array)
    in_pool = code[valid_rows] + pool.add(columns.scalar_text(array))

    def fill(scalars: Ints, starts: Ints) -> None:
        scalars[starts[valid_rows]] = in_pool

    letter = chr(LETTERS[columns.scalar_type(array.type)])
    one_if_valid = is_valid.view(np.int8)
    return _CutColumn(one_if_valid, [_ABSENT, letter], one_if_valid, fill)


def _cut_struct_column(array: pa.Array, pool: _ValuePool) -> _CutColumn:
    is_valid, fields = _validity(array), [_cut_column(child, pool) for child in array.flatten()]
    # Rows have one shape if all their fields do. One example of each shape is spelled out.
    shape: Ints = is_valid.view(np.int8)
    for field in fields:
        if (field.shape != field.shape[:1]).any():
            shape, _, _ = encode_together(shape, field.shape)
    shape, examples = encode_with_examples(shape)

    def members(name: str, field: _CutColumn) -> list[str]:
        key, values = columns.quote(name), (field.shapes[n] for n in field.shape[examples].tolist())
        return [_ABSENT if value == _ABSENT else f"{key}:{value}" for value in values]

    by_example = zip(is_valid[examples], *map(members, array.type.names, fields), strict=True)
    shapes = [
        "{" + ",".join(filter(None, texts)) + "}" if is_there else _ABSENT
        for is_there, *texts in by_example
    ]

    def fill(scalars: Ints, starts: Ints) -> None:
        for field in fields:
            field.fill(scalars, starts)
            starts = starts + field.scalar_counts

    counts = sum((field.scalar_counts for field in fields), np.zeros(len(array), np.int64))
    return _CutColumn(shape, shapes, counts, fill)


def _cut_list_column(array: pa.Array, pool: _ValuePool) -> _CutColumn:
    """Cuts a column of lists or maps. A map is a list whose items have keys."""
    is_valid, is_map = _validity(array), pa.types.is_map(array.type)
    values, lengths = columns.flatten_lists(array)
    keys, values = values.flatten() if is_map else (None, values)
    items = _cut_column(values, pool)
    item_shape, item_shapes = items.shape, [text or _NULL for text in items.shapes]
    if is_map:
        item_shape, item_shapes = _with_keys(keys, item_shape, item_shapes)

    # Rows have one shape if their runs of items do. The factor 2 keeps a null apart from `[]`.
    shape, examples = encode_with_examples(encode_runs(item_shape, lengths) * 2 + is_valid)
    first_item = offsets_of(lengths)
    opening, closing = "{}" if is_map else "[]"

    def shape_of_row(row: int) -> str:
        run = item_shape[first_item[row] : first_item[row + 1]].tolist()
        return opening + ",".join(map(item_shapes.__getitem__, run)) + closing

    shapes = [shape_of_row(row) if is_valid[row] else _ABSENT for row in examples.tolist()]
    # Unlike a null field, a null item is a scalar, and so takes a slot.
    is_null_item = ~_validity(values)
    scalars_before_item = offsets_of(items.scalar_counts + is_null_item)
    scalars_before_row = scalars_before_item.take(first_item)

    def fill(scalars: Ints, starts: Ints) -> None:
        shift = np.repeat(starts - scalars_before_row[:-1], lengths)
        items.fill(scalars, scalars_before_item[:-1] + shift)

    return _CutColumn(shape, shapes, np.diff(scalars_before_row), fill)


def _with_keys(keys: pa.Array, shape: Ints, shapes: list[str]) -> tuple[Ints, list[str]]:
    """Turns the shapes of a map's values into those of its members, as `n` into `"rpm":n`."""
    key, distinct_keys = encode_arrow(columns.scalar_text(columns.decode_dictionary(keys)))
    member, key, shape = encode_together(key, shape)
    quoted = map(columns.quote, distinct_keys.take(key).to_pylist())
    return member, [f"{text}:{shapes[n]}" for text, n in zip(quoted, shape, strict=True)]


def _validity(array: pa.Array) -> Bools:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    is_valid: Bools = array.is_valid().to_numpy(zero_copy_only=False)
    return is_valid


CLOSING_BRACKET = len(JsonType)

_KINDS = {byte: kind for kind, byte in enumerate(LETTERS)} | {ord(GAP): JsonType.NULL.value}
_KIND_OF_BYTE = bytes(_KINDS.get(byte, CLOSING_BRACKET) for byte in range(256))


class _Tokens(NamedTuple):
    kinds: Ints
    """The `JsonType` of each scalar and opening bracket, or `CLOSING_BRACKET`, in order."""
    key_codes: Ints
    """For each member of an object, in order, the position of its key in `keys`."""
    keys: pa.Array
    is_gap: Bools


def cut_shapes(shapes: pa.Array) -> _Tokens:
    """Cuts shapes into tokens and keys.

    >>> tokens = cut_shapes(pa.array([b'{"rpm": n, "tags": [s]}'], pa.large_binary()))
    >>> tokens.kinds.tolist()  # object, number, array, string, and two closing brackets
    [4, 0, 5, 1, 6, 6]
    >>> tokens.keys.take(tokens.key_codes).to_pylist()
    ['rpm', 'tags']
    """
    text, _ = bytes_and_offsets(shapes)
    # Outside its keys, a shape has no byte above the colon but letters, brackets and `GAP`.
    quotes, backslashes, is_token = lexer.build_masks(
        text, lexer.is_quote, lexer.is_backslash, lambda window: window > ord(":")
    )
    in_key = lexer.find_strings(quotes, lexer.positions(backslashes))
    tokens = text.take(lexer.positions(is_token & ~in_key))
    kinds = np.frombuffer(tokens.tobytes().translate(_KIND_OF_BYTE), np.uint8)
    return _Tokens(kinds, *_cut_keys(text, in_key), is_gap=tokens == ord(GAP))


def _cut_keys(text: Bytes, in_key: Bytes) -> tuple[Ints, pa.Array]:
    # With a cut after each opening quote and before each closing one, every other piece is a key.
    cuts = np.append(lexer.positions(lexer.edges(in_key)), len(text))
    cuts[:-1:2] += 1
    written = take_unchecked(
        slice_bytes(text, cuts), np.arange(0, len(cuts) - 1, 2, dtype=np.int32)
    )
    spelling, spellings = encode_arrow(written)
    if not pc.any(pc.match_substring(spellings, "\\")).as_py():
        return spelling, spellings.view(pa.large_string())
    # With escapes, one key can have several spellings.
    key, keys = encode_arrow(lexer.unescape(spellings))
    return key.take(spelling), keys
