"""Reads a single time exactly: a timestamp in any usual spelling, or an offset from a date."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from pipeline.base.canonical import EXACT

_TIMESTAMP = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(?::((?:[0-5][0-9]|60)(?:\.[0-9]+)?))?"
    r" ?(?:Z|UTC|([+-][0-9]{2}(?::?[0-9]{2})?))?)?",
    re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-][0-9]{1,6})([dh])")
_SECONDS = {"d": 86_400, "h": 3600}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def seconds_since_1970(text: str) -> Decimal | None:
    """A time with no offset is in UTC, and a date is its midnight."""
    if not (parts := _TIMESTAMP.fullmatch(text)):
        return None
    day, minute, second, offset = parts.groups()
    try:
        moment = datetime.fromisoformat(f"{day}T{minute or '00:00'}{offset or 'Z'}")
    except ValueError:
        return None
    return EXACT.add((moment - _EPOCH) // timedelta(seconds=1), Decimal(second or 0))


def seconds_at_offset(text: str, day: date) -> int | None:
    """Takes an offset from a day's midnight in UTC, as `+30d`. Returns the seconds since 1970.

    >>> seconds_at_offset("-12h", date(1970, 1, 2))
    43200
    """
    if not (offset := _OFFSET.fullmatch(text)):
        return None
    return (day - _EPOCH.date()).days * _SECONDS["d"] + int(offset[1]) * _SECONDS[offset[2]]
