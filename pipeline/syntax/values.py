"""Single values: their types and limits, their canonical spelling, and times read exactly."""

import decimal
import math
import re
import unicodedata
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import IntEnum

from pipeline.support.errors import UsageError
from pipeline.support.storage import redact

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_PATH_BYTES = 4 << 10
MAX_NAME_BYTES = 1 << 10
"""The limit for an id or a label, as each is repeated in every row of its device's drift."""

EMPTY_DOCUMENT = r"^\s*\{\s*\}"
"""A regular expression for the JSON of an object with no members."""
EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
"""Arithmetic that never rounds."""


class JsonType(IntEnum):
    """The type of a JSON value. Scalars come first, so `< OBJECT` tests for a scalar."""

    NUMBER = 0
    STRING = 1
    BOOLEAN = 2
    NULL = 3
    OBJECT = 4
    ARRAY = 5


TYPE_NAMES = tuple(member.name.lower() for member in JsonType)


def canonical_string(text: str, fold_case: bool) -> str:
    composed = unicodedata.normalize("NFC", text)
    return unicodedata.normalize("NFC", composed.casefold()) if fold_case else composed


def exact_number(text: str) -> Decimal | None:
    """Returns a JSON number unrounded, or None if it lies beyond the range of a double."""
    as_double = float(text)
    if as_double == 0:
        return Decimal(0) if _is_zero(text) else None
    if math.isinf(as_double) and not text.endswith("Infinity"):
        return None
    return Decimal(text)


def plain_decimal(text: str) -> str:
    """Spells a number with no exponent or trailing zeros. One too long for a path is all nines."""
    if _is_zero(text):
        return "0"
    try:
        number = Decimal(text)
    except decimal.InvalidOperation:
        number = None
    if number is None or abs(number.adjusted()) > MAX_PATH_BYTES:
        return "9" * MAX_PATH_BYTES
    return f"{EXACT.normalize(number):f}"


def element_name(text: str, type_: str, fold_case: bool) -> str:
    """Returns the name that a scalar gives an array's element."""
    if type_ == "string":
        return canonical_string(text, fold_case)
    return plain_decimal(text) if type_ == "number" else text


def _is_zero(text: str) -> bool:
    return not text.lower().partition("e")[0].strip("-0.")


_TIMESTAMP = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(?::((?:[0-5][0-9]|60)(?:\.[0-9]+)?))?"
    r" ?(?:Z|UTC|([+-][0-9]{2}(?::?[0-9]{2})?))?)?",
    re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-][0-9]{1,6})([dh])")
_DATE_IN_A_PATH = re.compile(r"\{date(?:([+-][0-9]+)d)?\}")
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def seconds_since_1970(text: str) -> Decimal | None:
    """Parses a timestamp exactly. A time with no offset is in UTC, and a date is its midnight."""
    if not (parts := _TIMESTAMP.fullmatch(text)):
        return None
    day, minute, second, offset = parts.groups()
    try:
        moment = datetime.fromisoformat(f"{day}T{minute or '00:00'}{offset or 'Z'}")
    except ValueError:
        return None
    return EXACT.add((moment - _EPOCH) // timedelta(seconds=1), Decimal(second or 0))


def fill_in_dates(path: str, run_date: date) -> str:
    """Fills in the run date, or a day before or after it.

    >>> fill_in_dates("{date}/{date-7d}.jsonl", date(2026, 3, 1))
    '2026-03-01/2026-02-22.jsonl'
    """
    try:
        return _DATE_IN_A_PATH.sub(lambda days: str(run_date + timedelta(int(days[1] or 0))), path)
    except OverflowError:
        raise UsageError(redact(f"a date in {path} is too far from the run date")) from None


def seconds_at_offset(text: str, day: date) -> int | None:
    """Takes an offset from a day's midnight in UTC, as `+30d`. Returns the seconds since 1970.

    >>> seconds_at_offset("-12h", date(1970, 1, 2))
    43200
    """
    if not (offset := _OFFSET.fullmatch(text)):
        return None
    midnight = (day - _EPOCH.date()).days * _SECONDS_PER_UNIT["d"]
    return midnight + int(offset[1]) * _SECONDS_PER_UNIT[offset[2]]
