"""Escapes untrusted text for terminals, spreadsheets and rules files.

Numbers and values for people: short, but never so short that they mislead.
"""

import json
import math
import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from itertools import islice, takewhile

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


_LONGEST = 80
_CONTEXT = 24
_PART_OF_A_SCRIPT = re.compile(r"(?<=[^\0-\x7f])[\u200c\u200d](?=.)|(?<=.)\u3000(?=.)")
_BLANKS = dict.fromkeys(map(ord, " \u200c\u200d\u3000"))


def counted(count: int, thing: str, things: str = "") -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


def some_of(names: Iterable[str], most: int = 20) -> str:
    first = list(islice(names, most + 1))
    return ", ".join(first[:most]) + (" and more" if len(first) > most else "")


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


def spelled(text: str, longest: int = _LONGEST, *, strictly: bool = False) -> str:
    r"""Cut short in the middle, and with all that cannot be seen spelled out.

    Joiners and the wide space are part of Persian and Japanese, so they stay unless `strictly`.

    >>> spelled("a\xa0b"), spelled("rack-0000000017", 9), spelled("東京\u3000駅") == "東京\u3000駅"
    ('a\\xa0b', 'rack-0…017', True)
    """
    if len(text) > longest:
        text = f"{text[: longest - longest // 3]}…{text[-(longest // 3) :]}"
    if text.isprintable():
        return text
    kept = set() if strictly else {found.start() for found in _PART_OF_A_SCRIPT.finditer(text)}
    return "".join(
        char if char.isprintable() or place in kept else char.encode("unicode_escape").decode()
        for place, char in enumerate(text)
    )


def look_alike(one: str, other: str) -> bool:
    """Whether two texts differ only in what `spelled` may leave unseen."""
    return one != other and one.translate(_BLANKS) == other.translate(_BLANKS)


def excerpts(target: str | None, observed: str | None) -> tuple[str | None, str | None]:
    """Both values cut short. Long ones start a little before the place where they first differ.

    >>> excerpts("x" * 200 + "a", "x" * 200 + "b")[1]
    '…xxxxxxxxxxxxxxxxxxxxxxxxb'
    """
    if len(target or "") <= _LONGEST and len(observed or "") <= _LONGEST:
        return target, observed
    start = 0
    if target and observed and target != observed:
        start = max(len(list(takewhile(bool, map(operator.eq, target, observed)))) - _CONTEXT, 0)

    def cut(text: str) -> str:
        end = start + _LONGEST
        return f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"

    return target and cut(target), observed and cut(observed)


def contrasted(target: str | None, observed: str | None) -> tuple[str | None, str | None]:
    """Their `excerpts`, `spelled` so that the difference shows."""
    target, observed = excerpts(target, observed)
    is_subtle = look_alike(target or "", observed or "")
    spell = partial(spelled, longest=2 * _LONGEST, strictly=is_subtle)
    return target and spell(target), observed and spell(observed)


def typed(type_: str | None, text: str | None) -> str:
    """A string is in quotes, so that `"8883"` is not taken for `8883`."""
    if type_ is None or text is None:
        return f"an {type_}" if type_ else "absent"
    return f'"{text}"' if type_ == "string" else text


def typed_sides(
    target: tuple[str | None, str | None],
    observed: tuple[str | None, str | None],
    expected: str | None,
) -> tuple[str, str]:
    """Takes each side's type and text. Returns what is wanted, and what was observed."""
    if expected:
        return expected, typed(*observed)
    if target == observed == ("array", None):
        return "one order", "another order"
    # If neither side has a path that has a row, it is one that most peers have.
    return typed(*target) if target[0] or observed[0] else "present", typed(*observed)
