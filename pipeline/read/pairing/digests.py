"""Tells whether records of one id have the same content."""

import hashlib
import json
from collections.abc import Callable
from decimal import Decimal

import msgspec
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.json_columns import as_json
from pipeline.base.canonical import EXACT
from pipeline.base.vocabulary import SIDES
from pipeline.read.pairing.spill import SpillFile


def _number(text: str) -> msgspec.Raw:
    return msgspec.Raw(str(EXACT.normalize(Decimal(text))))


_DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=msgspec.Raw)


def digests_of(
    file: SpillFile, wanted: pl.DataFrame, spelling: Callable[[bytes], bytes]
) -> pa.Table:
    """Adds to each wanted `row` of a file a `digest` of all that its verdict depends on."""
    records = pa.concat_tables(file.batches()).take(wanted["row"].to_arrow())
    texts = [as_json(records[side]) for side in SIDES] + [records["options"].fill_null(b"{}")]
    columns = [map(spelling, column.to_pylist()) for column in texts]
    columns += [records[name].to_pylist() for name in ("labels", "target_id", "refusals")]
    contents = map(msgspec.msgpack.encode, zip(*columns, strict=True))
    digests = pl.Series("digest", [hashlib.sha256(content).digest() for content in contents])
    return wanted.with_columns(digests).to_arrow()


def in_one_spelling(text: bytes) -> bytes:
    """Spaces, escapes, the order of keys and the way a number is written do not count.

    >>> in_one_spelling(b'{"b": 4.0, "a": "1"}') == in_one_spelling(b'{"a":"1","b":4}')
    True
    """
    try:
        return msgspec.json.encode(_DECODER.decode(text.decode()), order="sorted")
    except (ValueError, ArithmeticError, RecursionError):
        # The engine rejects such a record anyway.
        return text
