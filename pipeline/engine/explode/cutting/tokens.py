"""Cuts shapes into tokens and keys.

>>> tokens = cut_shapes(pa.array([b'{"rpm": n, "tags": [s]}'], pa.large_binary()))
>>> tokens.kinds.tolist()  # object, number, array, string, and two closing brackets
[4, 0, 5, 1, 6, 6]
>>> tokens.keys.take(tokens.key_codes).to_pylist()
['rpm', 'tags']
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Flags, Ints, encode_arrow, pieces, take, unpack
from pipeline.base.vocabulary import GAP, JsonType
from pipeline.engine.explode.documents import LETTERS

CLOSING_BRACKET = len(JsonType)

_KINDS = {byte: kind for kind, byte in enumerate(LETTERS)} | {ord(GAP): JsonType.NULL.value}
_KIND_OF_BYTE = bytes(_KINDS.get(byte, CLOSING_BRACKET) for byte in range(256))


class Tokens(NamedTuple):
    kinds: Ints
    """The `JsonType` of each scalar and opening bracket, or `CLOSING_BRACKET`, in order."""
    key_codes: Ints
    """For each member of an object, in order, the position of its key in `keys`."""
    keys: pa.Array
    is_gap: Flags


def cut_shapes(shapes: pa.Array) -> Tokens:
    text, _ = unpack(shapes)
    # Outside its keys, a shape has no byte above the colon but letters, brackets and gaps.
    quotes, backslashes, is_token = lexer.masks(
        text, lexer.is_quote, lexer.is_backslash, lambda part: part > ord(":")
    )
    in_key = lexer.strings(quotes, lexer.positions(backslashes))
    tokens = text.take(lexer.positions(is_token & ~in_key))
    kinds = np.frombuffer(tokens.tobytes().translate(_KIND_OF_BYTE), np.uint8)
    return Tokens(kinds, *_keys(text, in_key), is_gap=tokens == ord(GAP))


def _keys(text: Bytes, in_key: Bytes) -> tuple[Ints, pa.Array]:
    # With a cut after each opening quote and before each closing one, every other piece is a key.
    cuts = np.append(lexer.positions(lexer.edges(in_key)), len(text))
    cuts[:-1:2] += 1
    written = take(pieces(text, cuts), np.arange(0, len(cuts) - 1, 2, dtype=np.int32))
    spelling, spellings = encode_arrow(written)
    if not pc.any(pc.match_substring(spellings, "\\")).as_py():
        return spelling, spellings.view(pa.large_string())
    # With escapes, one key can have several spellings.
    key, keys = encode_arrow(lexer.unescape(spellings))
    return key.take(spelling), keys
