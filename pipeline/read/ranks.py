"""The numbers and timestamps behind `--latest-by`, as text that sorts exactly as they do."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from pipeline.base.canonical import EXACT, exact_number

Rank = str
"""Its first letter is its kind, as ranks of two kinds cannot be ordered."""

NO_RANK: Rank = ""
KINDS = {"n": "number", "t": "timestamp"}

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_TIMESTAMP = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2})"
    r"(?:[T ]([0-9]{2}:[0-9]{2})(?::((?:[0-5][0-9]|60)(?:\.[0-9]+)?))?"
    r" ?(?:Z|UTC|([+-][0-9]{2}(?::?[0-9]{2})?))?)?",
    re.IGNORECASE,
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COMPLEMENT = str.maketrans("0123456789", "9876543210")


def rank_of(text: str, *, is_number: bool) -> Rank | None:
    if is_number:
        number = exact_number(text) if _NUMBER.fullmatch(text) else None
        return None if number is None else "n" + _sortable(number)
    seconds = _seconds(text)
    return None if seconds is None else "t" + _sortable(seconds)


def _seconds(text: str) -> Decimal | None:
    """A time with no offset is in UTC, and a date is its midnight."""
    if not (parts := _TIMESTAMP.fullmatch(text)):
        return None
    day, minute, second, offset = parts.groups()
    try:
        moment = datetime.fromisoformat(f"{day}T{minute or '00:00'}{offset or 'Z'}")
    except ValueError:
        return None
    return EXACT.add((moment - _EPOCH) // timedelta(seconds=1), Decimal(second or 0))


def _sortable(number: Decimal) -> str:
    if not number:
        return "1"
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    magnitude = f"{number.adjusted() + 500:03}{digits}"
    return f"2{magnitude}" if number > 0 else f"0{magnitude.translate(_COMPLEMENT)}~"
