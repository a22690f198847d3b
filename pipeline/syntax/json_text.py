"""Validates and writes JSON, without rounding a number or quoting faulty text."""

import json
import re
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.support.errors import RecordError
from pipeline.support.formatting import escape_controls_in_json
from pipeline.syntax.values import MAX_DEPTH

_VALIDATOR = msgspec.json.Decoder(Raw)
_OUTPUT_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
LOSSLESS_DECODER = json.JSONDecoder(parse_int=Raw, parse_float=Raw, parse_constant=Raw)
"""Decodes all levels, accepts NaN and Infinity, and leaves each number as it was written."""
_FAST_DECODER = msgspec.json.Decoder(float_hook=Raw)
_MINUS_ZERO = re.compile(rb"-0[,\]}\s]")


def parse_lossless(text: bytes) -> Any:
    """Parses valid JSON. A number becomes a `Raw`, or an `int` if that keeps its spelling.

    msgspec saves an eighth of a run that reshapes every document, but knows no `-0` or NaN.

    >>> [bytes(encode(parse_lossless(text))) for text in (b"[1.50, 7]", b"[-0, NaN]")]
    [b'[1.50,7]', b'[-0,NaN]']
    """
    try:
        if not _MINUS_ZERO.search(text):
            return _FAST_DECODER.decode(text)
    except msgspec.DecodeError:
        pass
    return LOSSLESS_DECODER.decode(text.decode())


def validate_json(text: bytes, what: str) -> Raw:
    """Raises unless the text is JSON. msgspec decides, or Python's parser for NaN and Infinity."""
    try:
        decoded = text.decode()
        try:
            return _VALIDATOR.decode(text)
        except msgspec.DecodeError:
            if "NaN" not in decoded and "Infinity" not in decoded:
                raise
        return encode(LOSSLESS_DECODER.decode(decoded))
    except RecursionError:
        raise too_deep_error(what) from None
    except UnicodeDecodeError as error:
        cause, detail = "is not UTF-8", f"byte {error.start}"
    except UnicodeEncodeError:
        cause, detail = "is not JSON", "half of a surrogate pair"
    except ValueError as error:
        cause, detail = "is not JSON", _parser_message(error)
        if b"\0" in text[:2]:
            cause, detail = "is not UTF-8", "it may be UTF-16"
    raise RecordError("invalid_json", f"{what} {cause}", detail)


def encode(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def to_json(value: object) -> str:
    """Returns JSON that is safe to show in a terminal."""
    return escape_controls_in_json(_OUTPUT_ENCODER.encode(value).decode())


def too_deep_error(what: str) -> RecordError:
    return RecordError("too_large", f"{what} is nested deeper than {MAX_DEPTH}")


def _parser_message(error: ValueError) -> str:
    """Rewords the error of either parser. Both say where and why, and neither quotes the text."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.lower()}, character {error.pos}"
    message = str(error).removeprefix("JSON is malformed: ").replace(" (", ", ").removesuffix(")")
    return message.replace("Input data was truncated", "it ends too early")
