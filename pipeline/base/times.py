"""Reads a single time exactly: a timestamp in any usual spelling, or an offset from a date."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from pipeline.base.canonical import EXACT
from pipeline.base.errors import UsageError
from pipeline.base.storage import redact

_TIMESTAMP = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(?::((?:[0-5][0-9]|60)(?:\.[0-9]+)?))?"
    r" ?(?:Z|UTC|([+-][0-9]{2}(?::?[0-9]{2})?))?)?",
    re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-][0-9]{1,6})([dh])")
_DATE_IN_A_PATH = re.compile(r"\{date(?:([+-][0-9]+)d)?\}")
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


def with_dates(path: str, run_date: date) -> str:
    """Fills in the run date, or a day before or after it.

    >>> with_dates("{date}/{date-7d}.jsonl", date(2026, 3, 1))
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
    return (day - _EPOCH.date()).days * _SECONDS["d"] + int(offset[1]) * _SECONDS[offset[2]]
