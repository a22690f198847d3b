"""Validates and writes JSON, without rounding a number or quoting faulty text."""

import json
import re
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.support.errors import RecordError
from pipeline.support.formatting import visible_json
from pipeline.syntax.values import MAX_DEPTH

_ANY = msgspec.json.Decoder(Raw)
_FOR_PEOPLE = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
WHOLE = json.JSONDecoder(parse_int=Raw, parse_float=Raw, parse_constant=Raw)
"""Opens every level, NaN and all, and leaves each number as it was written."""
_QUICK = msgspec.json.Decoder(float_hook=Raw)
_MINUS_ZERO = re.compile(rb"-0[,\]}\s]")


def parsed(text: bytes) -> Any:
    """Takes valid JSON. A number is a `Raw`, or an `int` if that is written in the same way.

    msgspec saves an eighth of a run that reshapes every document, but knows no `-0` or NaN.

    >>> [bytes(encode(parsed(text))) for text in (b"[1.50, 7]", b"[-0, NaN]")]
    [b'[1.50,7]', b'[-0,NaN]']
    """
    try:
        return WHOLE.decode(text.decode()) if _MINUS_ZERO.search(text) else _QUICK.decode(text)
    except msgspec.DecodeError:
        return WHOLE.decode(text.decode())


def validated(text: bytes, what: str) -> Raw:
    """msgspec decides what is JSON. It knows no NaN or Infinity, so those go to Python's parser."""
    try:
        decoded = text.decode()
        try:
            return _ANY.decode(text)
        except msgspec.DecodeError:
            if "NaN" not in decoded and "Infinity" not in decoded:
                raise
        return encode(WHOLE.decode(decoded))
    except RecursionError:
        raise too_deep(what) from None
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
    return visible_json(_FOR_PEOPLE.encode(value).decode())


def too_deep(what: str) -> RecordError:
    return RecordError("too_large", f"{what} is nested deeper than {MAX_DEPTH}")


def _parser_message(error: ValueError) -> str:
    """Both parsers say where and why, and neither quotes the text."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.lower()}, character {error.pos}"
    message = str(error).removeprefix("JSON is malformed: ").replace(" (", ", ").removesuffix(")")
    return message.replace("Input data was truncated", "it ends too early")
