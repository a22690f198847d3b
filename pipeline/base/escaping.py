"""Escapes untrusted text for terminals, spreadsheets and rules files."""

import json
import re
from decimal import Decimal

_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
"""Control characters, and those that turn the direction of what follows."""
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN_PATH = re.compile(r"/[A-Za-z0-9_/*.~-]*")


def visible(text: str) -> str:
    r"""With control characters spelled out, as `\n` and `\x1b`."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def visible_json(text: str) -> str:
    """The same JSON. Encoders leave the control characters past ASCII as they are."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def no_formula(cell: str) -> str:
    """A leading apostrophe makes a spreadsheet take a cell for text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def yaml_scalar(value: object) -> str:
    r"""JSON is YAML too, but for characters that YAML does not allow or takes for line breaks.

    >>> [yaml_scalar(one) for one in ("/a/*", "**/psk", Decimal("1E-7"), ["é", "\u2028"])]
    ['/a/*', '"**/psk"', '0.0000001', '["é", "\\U00002028"]']
    """
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, str) and _PLAIN_PATH.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
