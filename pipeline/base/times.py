"""Reads a single timestamp exactly, in any of its usual spellings."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from pipeline.base.canonical import EXACT

_TIMESTAMP = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(?::((?:[0-5][0-9]|60)(?:\.[0-9]+)?))?"
    r" ?(?:Z|UTC|([+-][0-9]{2}(?::?[0-9]{2})?))?)?",
    re.IGNORECASE,
)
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
