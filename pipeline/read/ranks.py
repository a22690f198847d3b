"""The numbers and timestamps behind `--latest-by`, as text that sorts exactly as they do."""

import re
from decimal import Decimal

from pipeline.base.canonical import exact_number
from pipeline.base.times import seconds_since_1970

Rank = str
"""Its first letter is its kind, as ranks of two kinds cannot be ordered."""

NO_RANK: Rank = ""
KINDS = {"n": "number", "t": "timestamp"}

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_COMPLEMENT = str.maketrans("0123456789", "9876543210")


def rank_of(text: str, *, is_number: bool) -> Rank | None:
    if is_number:
        number = exact_number(text) if _NUMBER.fullmatch(text) else None
        return None if number is None else "n" + _sortable(number)
    seconds = seconds_since_1970(text)
    return None if seconds is None else "t" + _sortable(seconds)


def _sortable(number: Decimal) -> str:
    if not number:
        return "1"
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    magnitude = f"{number.adjusted() + 500:03}{digits}"
    return f"2{magnitude}" if number > 0 else f"0{magnitude.translate(_COMPLEMENT)}~"
