"""Formats values for people, short but never misleading, and escapes untrusted text."""

import json
import math
import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from itertools import islice, takewhile

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
"""Control characters, and the marks that change the direction of the text after them."""
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN_PATH = re.compile(r"/[A-Za-z0-9_/*.~-]*")
_MAX_LENGTH = 80
_LENGTH_BEFORE_DIFFERENCE = 24
_JOINER_OR_WIDE_SPACE = re.compile(r"(?<=[^\0-\x7f])[\u200c\u200d](?=.)|(?<=.)\u3000(?=.)")
_WITHOUT_BLANKS = dict.fromkeys(map(ord, " \u200c\u200d\u3000"))


def escape_controls(text: str) -> str:
    r"""Escapes control characters for a terminal, as `\n` and `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_controls_in_json(text: str) -> str:
    """Escapes the control characters beyond ASCII, which JSON encoders leave as they are."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_formula(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def yaml_scalar(value: object) -> str:
    r"""Writes a value for a YAML file: as JSON, with the characters that YAML misreads escaped.

    >>> [yaml_scalar(one) for one in ("/a/*", "**/psk", Decimal("1E-7"), ["é", "\u2028"])]
    ['/a/*', '"**/psk"', '0.0000001', '["é", "\\U00002028"]']
    """
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, str) and _PLAIN_PATH.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(names: Iterable[str], limit: int = 20) -> str:
    first = list(islice(names, limit + 1))
    return ", ".join(first[:limit]) + (" and more" if len(first) > limit else "")


def format_percent(part: float, whole: float) -> str:
    """Formats a share with enough digits to distinguish it from 0% and from 100%.

    >>> [format_percent(*pair) for pair in ((2, 20_000), (19_998, 20_000), (27, 38), (0, 0))]
    ['0.01%', '99.99%', '71.1%', '0%']
    """
    share = 100 * part / whole if whole else 0
    gap = min(share, 100 - share)
    decimals = max(1, 1 - math.floor(math.log10(gap))) if gap else 1
    return f"{share:.{decimals}f}".rstrip("0").rstrip(".") + "%"


def round_delta(delta: float | None, allowed: float | None) -> tuple[float | None, float | None]:
    """Rounds both to four digits, or more if they would look equal. Integer digits are kept.

    >>> round_delta(12345.6, 0.08261), round_delta(0.20001, 0.2)
    ((12346.0, 0.08261), (0.20001, 0.2))
    """
    for digits in range(4, 18):
        short = _round_to_digits(delta, digits), _round_to_digits(allowed, digits)
        if short[0] is None or abs(short[0]) != short[1] or abs(delta or 0) == allowed:
            break
    return short


def _round_to_digits(number: float | None, digits: int) -> float | None:
    if number is None or not math.isfinite(number):
        return None
    return round(number, 0) if abs(number) >= 10**digits else float(f"{number:.{digits}g}")


def format_number(number: float) -> str:
    """Formats a number, with an exponent only if it has too many zeros to count.

    >>> format_number(12100.0), format_number(0.00002), format_number(3e40)
    ('12,100', '0.00002', '3e+40')
    """
    if number and not 1e-9 <= abs(number) < 1e15:
        return f"{number:.15g}"
    return f"{Decimal(repr(number)).normalize():,f}"


def format_text(text: str, max_length: int = _MAX_LENGTH, *, strictly: bool = False) -> str:
    r"""Shortens a text in the middle, and escapes every invisible character.

    Joiners and the wide space are part of Persian and Japanese, so they stay unless `strictly`.

    >>> format_text("a\xa0b"), format_text("rack-0000000017", 9)
    ('a\\xa0b', 'rack-0…017')
    >>> format_text("東京\u3000駅") == "東京\u3000駅"
    True
    """
    if len(text) > max_length:
        text = f"{text[: max_length - max_length // 3]}…{text[-(max_length // 3) :]}"
    if text.isprintable():
        return text
    kept = set() if strictly else {match.start() for match in _JOINER_OR_WIDE_SPACE.finditer(text)}
    return "".join(
        char if char.isprintable() or index in kept else char.encode("unicode_escape").decode()
        for index, char in enumerate(text)
    )


def look_alike(one: str, other: str) -> bool:
    """Whether two texts differ only in spaces and joiners, which may be shown unescaped."""
    return one != other and one.translate(_WITHOUT_BLANKS) == other.translate(_WITHOUT_BLANKS)


def shorten_values(target: str | None, observed: str | None) -> tuple[str | None, str | None]:
    """Shortens two values. Long ones start a little before their first difference.

    >>> shorten_values("x" * 200 + "a", "x" * 200 + "b")[1]
    '…xxxxxxxxxxxxxxxxxxxxxxxxb'
    """
    if len(target or "") <= _MAX_LENGTH and len(observed or "") <= _MAX_LENGTH:
        return target, observed
    start = 0
    if target and observed and target != observed:
        common_length = len(list(takewhile(bool, map(operator.eq, target, observed))))
        start = max(common_length - _LENGTH_BEFORE_DIFFERENCE, 0)

    def cut(text: str) -> str:
        end = start + _MAX_LENGTH
        return f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"

    return target and cut(target), observed and cut(observed)


def contrast_values(target: str | None, observed: str | None) -> tuple[str | None, str | None]:
    """Shortens and escapes two values so that their difference shows."""
    target, observed = shorten_values(target, observed)
    is_subtle = look_alike(target or "", observed or "")
    escape = partial(format_text, max_length=2 * _MAX_LENGTH, strictly=is_subtle)
    return target and escape(target), observed and escape(observed)


def format_side(type_: str | None, text: str | None) -> str:
    """Formats one side's value. A string is quoted, so that `"8883"` is not taken for `8883`."""
    if type_ is None or text is None:
        return f"an {type_}" if type_ else "absent"
    return f'"{text}"' if type_ == "string" else text


def format_sides(
    target: tuple[str | None, str | None],
    observed: tuple[str | None, str | None],
    expected: str | None,
) -> tuple[str, str]:
    """Returns the texts for what is wanted and what was observed. A side is its type and text."""
    if expected:
        return expected, format_side(*observed)
    if target == observed == ("array", None):
        return "one order", "another order"
    # A row with no type on either side is for a path that most peers have, and this device lacks.
    return format_side(*target) if target[0] or observed[0] else "present", format_side(*observed)
