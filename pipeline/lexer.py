"""The strings in JSON text, found with whole-buffer operations instead of a loop over bytes."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.codes import Bytes, Flags, Ints


def backslashes_in(text: Bytes) -> Ints:
    return np.flatnonzero(text == ord("\\"))


def escaping(backslashes: Ints) -> Ints:
    """In a run of backslashes, the first, third, fifth and so on each escape the next byte."""
    starts_run = np.diff(backslashes, prepend=-2) > 1
    run_start = np.maximum.accumulate(np.where(starts_run, backslashes, 0))
    found: Ints = backslashes[(backslashes - run_start) % 2 == 0]
    return found


def packed_strings(text: Bytes, backslashes: Ints) -> Bytes:
    """One bit a byte, as `np.packbits` orders them: see `inside_strings`."""
    is_quote = text == ord('"')
    is_quote[escaping(backslashes) + 1] = False
    packed = np.packbits(is_quote)
    # A running exclusive or: first within each word of 64 bits, then from word to word.
    words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view(">u8").astype(np.uint64)
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words >> shift
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] & 1)
    return words.astype(">u8").view(np.uint8)[: len(packed)]


def inside_strings(text: Bytes) -> Flags:
    """True from each opening quote up to, but not including, its closing quote."""
    packed = packed_strings(text, backslashes_in(text))
    return np.unpackbits(packed, count=len(text)).view(np.bool_)


def unescape(contents: pa.Array) -> pa.Array:
    """What stands between the quotes of valid JSON strings, as the text that it means."""
    as_list = pa.LargeListArray.from_arrays([0, len(contents)], contents)
    joined = pc.binary_join(as_list, pa.scalar(b'","', contents.type))[0].as_py()
    strings = msgspec.json.decode(b'["%b"]' % joined) if len(contents) else []
    return pa.array(strings, pa.large_string())
