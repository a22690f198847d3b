"""What a value means under `compare_as`, worked out the long way."""

import ipaddress
import math
import re
from decimal import Context, Decimal
from fractions import Fraction

from tests.reference.values import SPECIAL, Number

DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
SECONDS = {"ns": "1e-9", "us": "1e-6", "µs": "1e-6", "ms": "1e-3", "s": 1, "m": 60, "h": 3600}
SECONDS |= {"d": 86400, "W": 604800, "D": 86400, "H": 3600, "M": 60, "S": 1}
FACTORS = {"n": "1e-9", "u": "1e-6", "m": "1e-3", "k": 1000}
FACTORS |= {letter: 1000 ** (power + 2) for power, letter in enumerate("MGTPE")}
FACTORS |= {f"{letter}i": 1024 ** (power + 1) for power, letter in enumerate("KMGTPE")}


class Exact(str):
    """A meaning that no tolerance and no folding applies to."""


def plain(number):
    digits = Context(prec=2000).divide(Decimal(number.numerator), Decimal(number.denominator))
    return Number(f"{digits:f}")


def number(value):
    if value in SPECIAL or not re.fullmatch(rf"[+-]?{DECIMAL}([eE][+-]?\d+)?", value, re.ASCII):
        return None
    # The address 02005e1000000002 looks like a number, but no double can hold it.
    return None if math.isinf(float(value)) else plain(Fraction(value))


def duration(value):
    go, iso = rf"({DECIMAL})(ns|us|µs|ms|s|m|h|d)", r"(\d+(?:\.\d+)?)([WDHMS])"
    fixed_units = r"([\d.]+W)?([\d.]+D)?(T([\d.]+H)?([\d.]+M)?([\d.]+S)?)?"
    is_iso = re.fullmatch(rf"-?P(0Y)?(0M)?{fixed_units}", value)
    if not (re.fullmatch(rf"[+-]?({go})+", value) or (is_iso and value[-1] not in "PT")):
        return number(value)
    terms = re.findall(iso if is_iso else go, value)
    total = sum(Fraction(count) * Fraction(SECONDS[unit]) for count, unit in terms)
    return plain(-total if value[0] == "-" else total)


def quantity(value):
    found = re.fullmatch(rf"([+-]?{DECIMAL})({'|'.join(FACTORS)})", value)
    return plain(Fraction(found[1]) * Fraction(FACTORS[found[2]])) if found else number(value)


def ip(value):
    try:
        return Exact((ipaddress.ip_interface if "/" in value else ipaddress.ip_address)(value))
    except ValueError:
        return None


def mac(value):
    eui_48 = "xx:xx:xx:xx:xx:xx|xx-xx-xx-xx-xx-xx|xxxx[.]xxxx[.]xxxx|x{12}"
    forms = f"{eui_48}|xx(:xx){{7}}|xx(-xx){{7}}|x{{16}}".replace("x", "[0-9a-f]")
    pairs = re.findall("[0-9a-f]{2}", value.lower())
    return Exact(":".join(pairs)) if re.fullmatch(forms, value.lower()) else None


def boolean(value):
    for word, others in {"true": "1 yes on enabled", "false": "0 no off disabled"}.items():
        if value.lower() in (word, *others.split()):
            return Exact(word)
    return None


def ranges(value):
    members = set()
    for part in value.split(","):
        found = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part, re.ASCII)
        if not found or int(found[1]) > int(found[2] or found[1]):
            return None
        members.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    firsts = sorted(one for one in members if one - 1 not in members)
    lasts = sorted(one for one in members if one + 1 not in members)
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return Exact(",".join(runs))


def text(value):
    return " ".join(value.split())


def meaning(kind, value):
    """None if it cannot be read."""
    if isinstance(value, Number) and kind in ("duration", "quantity", "boolean", "ranges"):
        value = number(value)
    elif isinstance(value, bool) and kind == "boolean":
        value = str(value)
    elif type(value) is not str:
        return None
    readers = {one.__name__: one for one in (ip, mac, duration, quantity, boolean, ranges, text)}
    return None if value is None else readers[kind](str(value))
