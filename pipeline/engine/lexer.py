r"""Finds the strings of JSON text with bit masks, which look at every byte at once.

A mask has one bit for each byte of the text, as `np.packbits` packs them.

>>> text = np.frombuffer(rb'["a\"b", 1]', np.uint8)
>>> quotes, backslashes = build_masks(text, is_quote, is_backslash)
>>> positions(quotes).tolist()
[1, 4, 6]
>>> in_string = find_strings(quotes, positions(backslashes))
>>> positions(in_string).tolist(), positions(edges(in_string)).tolist()
([1, 2, 3, 4, 5], [1, 6])
"""

from collections.abc import Callable

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.engine.arrays import Bools, Bytes, Ints

_Uint64s = NDArray[np.uint64]

_WINDOW_BYTES = 1 << 18
"""This many bytes stay in the processor's cache from one operation to the next."""
_SPARSE_RATIO, _FEW_BYTES = 50, 200
"""NumPy beats Polars on a mask if at most one byte in 50 has a set bit, or at most 200 bytes do."""
_IN_WINDOW = pl.Series(np.arange(_WINDOW_BYTES, dtype=np.int32))
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def build_masks(text: Bytes, *tests: Callable[[Bytes], Bools]) -> Bytes:
    """Returns a mask for each test."""
    result = np.empty((len(tests), -(-len(text) // 8)), np.uint8)
    for start in range(0, len(text), _WINDOW_BYTES):
        end = start + _WINDOW_BYTES
        for mask, test in zip(result, tests, strict=True):
            mask[start // 8 : end // 8] = np.packbits(test(text[start:end]))
    return result


def positions(mask: Bytes) -> Ints:
    """Returns the positions of the set bits."""
    if np.count_nonzero(mask) <= max(len(mask) // _SPARSE_RATIO, _FEW_BYTES):
        in_byte = np.flatnonzero(mask != 0).astype(np.int32)
        byte, bit = np.divmod(np.flatnonzero(np.unpackbits(mask[in_byte])).astype(np.int32), 8)
        return in_byte.take(byte) * 8 + bit
    # Polars filters by bits several times faster than NumPy finds them.
    bits = pa.py_buffer(mask.tobytes().translate(_REVERSED_BITS))
    flags = pl.Series(pa.Array.from_buffers(pa.bool_(), 8 * len(mask), [None, bits]))
    by_window = []
    for start in range(0, len(flags), _WINDOW_BYTES):
        window = flags.slice(start, _WINDOW_BYTES)
        in_window = _IN_WINDOW.slice(0, len(window)).filter(window).to_numpy()
        by_window.append(in_window + np.int32(start))
    return np.concatenate(by_window)


def edges(mask: Bytes) -> Bytes:
    """Marks the first bit of each run of set bits, and the first bit after it."""
    changes: Bytes = np.bitwise_xor(mask, mask >> 1)
    changes[1:] ^= mask[:-1] * np.uint8(0x80)
    return changes


def is_quote(text: Bytes) -> Bools:
    return np.equal(text, ord('"'))


def is_backslash(text: Bytes) -> Bools:
    return np.equal(text, ord("\\"))


def is_bracket(text: Bytes) -> Bools:
    """Finds brackets outside strings, where no other byte lies past "z" in lower case."""
    found: Bools = (text | 0x20) > ord("z")
    return found


def as_words(mask: Bytes) -> _Uint64s:
    """Returns a mask as words of 64 bits, in which earlier text is higher. Zeros fill the last."""
    return np.append(mask, np.zeros(8 - len(mask) % 8, np.uint8)).view(">u8").astype(np.uint64)


def as_mask(words: _Uint64s, length: int) -> Bytes:
    return words.astype(">u8").view(np.uint8)[:length]


def find_strings(quotes: Bytes, backslashes: Ints) -> Bytes:
    """Marks the bytes from each opening quote up to, but not including, its closing quote."""
    words = as_words(quotes)
    if len(backslashes):
        # In a run of backslashes, the first, third, fifth and so on each escape the next byte.
        starts_run = np.diff(backslashes, prepend=-2) > 1
        run_start = np.maximum.accumulate(np.where(starts_run, backslashes, 0))
        escaped = backslashes[(backslashes - run_start) % 2 == 0] + 1
        np.bitwise_and.at(words, escaped >> 6, ~(1 << (63 - escaped % 64).astype(np.uint64)))
    # A running exclusive or: first within each word, then from word to word.
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words >> shift
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] & 1)
    return as_mask(words, len(quotes))


def unescape(contents: pa.Array) -> pa.Array:
    """Resolves the escapes in the contents of valid JSON strings, given without their quotes."""
    as_list = pa.LargeListArray.from_arrays([0, len(contents)], contents)
    joined = pc.binary_join(as_list, pa.scalar(b'","', contents.type))[0].as_py()
    texts = msgspec.json.decode(b'["%b"]' % joined) if len(contents) else []
    return pa.array(texts, pa.large_string())
