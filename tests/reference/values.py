"""JSON values as they were written."""

import json
import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

SPECIAL = ("NaN", "Infinity", "-Infinity")
TIMESTAMP = r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d)(\.\d{1,9})?\d*([Zz]|[+-]\d\d:\d\d)"
ABSENT = object()


class Number(str):
    """A number as it was written."""


class Array(list):
    """The array around a lone value."""


class RejectError(Exception):
    """It has the reason."""


GAP = {"no element": "of the observed side has this number"}


def parse(text):
    return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=Number)


def type_of(value):
    names = {
        Number: "number",
        str: "string",
        bool: "boolean",
        dict: "object",
        list: "array",
    }
    return names.get(type(value), "null")


def text_of(value):
    if isinstance(value, dict | list):
        return None if value else json.dumps(value)
    return str(value) if isinstance(value, str) else json.dumps(value)


def instant(text):
    if not (parts := re.fullmatch(TIMESTAMP, text, re.ASCII)):
        return None
    try:
        moment = datetime.fromisoformat((parts[1] + parts[3]).upper())
    except ValueError:
        return None
    seconds = (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(seconds=1)
    return seconds + Fraction("0" + (parts[2] or ""))
