"""Numbers and values for people: short, but never so short that they mislead."""

import math
import operator
from decimal import Decimal
from itertools import takewhile

_LONGEST = 80
_CONTEXT = 24


def counted(count: int, thing: str, things: str = "") -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


def percent(part: float, whole: float) -> str:
    """With the digits that it takes to tell it from 0% and from 100%.

    >>> percent(2, 20_000), percent(19_998, 20_000), percent(27, 38), percent(0, 0)
    ('0.01%', '99.99%', '71.1%', '0%')
    """
    share = 100 * part / whole if whole else 0
    gap = min(share, 100 - share)
    places = max(1, 1 - math.floor(math.log10(gap))) if gap else 1
    return f"{share:.{places}f}".rstrip("0").rstrip(".") + "%"


def rounded(delta: float | None, allowed: float | None) -> tuple[float | None, float | None]:
    """To four digits, or to as many as it takes to show that the two differ. Whole digits stay.

    >>> rounded(12345.6, 0.08261), rounded(0.20001, 0.2)
    ((12346.0, 0.08261), (0.20001, 0.2))
    """
    for digits in range(4, 18):
        short = _to_digits(delta, digits), _to_digits(allowed, digits)
        if short[0] is None or abs(short[0]) != short[1] or abs(delta or 0) == allowed:
            break
    return short


def _to_digits(number: float | None, digits: int) -> float | None:
    if number is None or not math.isfinite(number):
        return None
    return round(number, 0) if abs(number) >= 10**digits else float(f"{number:.{digits}g}")


def figure(number: float) -> str:
    """With an exponent only where the zeros could not be counted.

    >>> figure(12100.0), figure(0.00002), figure(3e40)
    ('12,100', '0.00002', '3e+40')
    """
    if number and not 1e-9 <= abs(number) < 1e15:
        return f"{number:.15g}"
    return f"{Decimal(repr(number)).normalize():,f}"


def times(allowance_used: float) -> str:
    """Rounded down, as it is a charge."""
    scale = 10 if allowance_used < 10 else 1
    shown = math.floor(min(allowance_used, 1e300) * scale + 1e-9) / scale
    return "just over" if shown <= 1 else f"{figure(shown)} times"


def spelled(text: str, longest: int = _LONGEST) -> str:
    r"""Cut short, and with all that cannot be seen spelled out: a no-break space is `\xa0`."""
    text = text if len(text) <= longest else f"{text[:longest]}…"
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def contrasted(target: str | None, observed: str | None) -> tuple[str | None, str | None]:
    """Both values `spelled`. Long ones start a little before the place where they first differ.

    >>> contrasted("x" * 200 + "a", "x" * 200 + "b")[1]
    '…xxxxxxxxxxxxxxxxxxxxxxxxb'
    """
    if target and observed and max(len(target), len(observed)) > _LONGEST and target != observed:
        start = len(list(takewhile(bool, map(operator.eq, target, observed)))) - _CONTEXT
        if start > 0:
            target, observed = f"…{target[start:]}", f"…{observed[start:]}"
    return target and spelled(target), observed and spelled(observed)


def typed(type_: str | None, text: str | None) -> str:
    """A string is in quotes, so that `"8883"` is not taken for `8883`."""
    if type_ is None or text is None:
        return f"an {type_}" if type_ else "absent"
    return f'"{text}"' if type_ == "string" else text
