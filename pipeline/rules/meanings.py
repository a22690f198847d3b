"""The kinds of `compare_as`. Each has a reader, which returns a value's canonical spelling.

To add a kind, list its reader in `VALUE_KINDS`. A reader returns None for invalid text.
"""

import ipaddress
import re
import socket
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Literal, NamedTuple

from pipeline.syntax.values import EXACT, exact_number, plain_decimal

_Reader = Callable[[str], str | None]

_MAX_CACHED_VALUES, _MAX_CACHED_LENGTH = 1 << 14, 200


class ValueKind(NamedTuple):
    read: _Reader
    """Takes a string as it is, a number in plain decimal, and `true` or `false`."""
    types: tuple[str, ...]
    """The types of value that the reader accepts."""
    example: str
    compares_as: Literal["number", "string"] | None = None
    """Which checks judge the canonical values. With None, they have to be identical."""

    def meaning(self, type_: str, text: str) -> str | None:
        if type_ not in self.types:
            return None
        return self.read(plain_decimal(text) if type_ == "number" else text)


def _read_ip(text: str) -> str | None:
    """Reads an address with `socket`, in a tenth of the time that `ipaddress` takes.

    >>> _read_ip("2001:0DB8:0:0:0:0:0:1"), _read_ip("10.0.0.1/255.255.255.0"), _read_ip("010.0.0.1")
    ('2001:db8::1', '10.0.0.1/24', None)
    """
    address, slash, mask = text.partition("/")
    host, percent, zone = address.partition("%")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        host = socket.inet_ntop(family, socket.inet_pton(family, host))
        return f"{host}{percent}{zone}{slash and _prefix_length(family, mask)}"
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=256)
def _prefix_length(family: int, mask: str) -> str:
    network = ipaddress.ip_network(f"{'::' if family == socket.AF_INET6 else '0.0.0.0'}/{mask}")
    if "." in mask and mask != str(network.netmask):
        raise ValueError("0.0.0.255 is a wildcard, and as a netmask it would be a fault")
    return f"/{network.prefixlen}"


_MAC = re.compile(
    r"(?ai)H{2}(?::H{2}){5}|H{6}-H{6}|(?:0x)?H{12}(?:H{4})?|H{4}([.:-])H{4}(?:\1H{4}){1,2}".replace(
        "H", "[0-9a-f]"
    )
)
_MAC_BY_BYTES = re.compile(
    r"(?ai)H{1,2}([:-])(?:H{1,2}\1){4}(?:(?:H{1,2}\1){2})?H{1,2}".replace("H", "[0-9a-f]")
)


def _read_mac(text: str) -> str | None:
    """Reads six bytes, or the eight of an EUI-64. Some tools leave out a byte's leading zero.

    >>> tuple(map(_read_mac, ("AABB.CCDD.EEFF", "0-1B-63-84-45-E6", "0x00124B0001020304")))
    ('aa:bb:cc:dd:ee:ff', '00:1b:63:84:45:e6', '00:12:4b:00:01:02:03:04')
    """
    if _MAC.fullmatch(text):
        digits = text.lower().removeprefix("0x").replace(".", "").replace("-", "").replace(":", "")
        return bytes.fromhex(digits).hex(":")
    found = _MAC_BY_BYTES.fullmatch(text)
    return found and ":".join([byte.zfill(2) for byte in text.lower().split(found[1])])


_DECIMAL = r"(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)"
_NUMBER = re.compile(rf"[+-]?{_DECIMAL}(?:[eE][+-]?[0-9]+)?")

_SECONDS = {
    "ns": Decimal("1e-9"),
    **dict.fromkeys(("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), Decimal("1e-6")),
    "ms": Decimal("1e-3"),
    "s": Decimal(1),
    "m": Decimal(60),
    "h": Decimal(3600),
    "d": Decimal(86_400),
}
_GO_TERM = re.compile(rf"({_DECIMAL})({'|'.join(_SECONDS)})")
_GO_DURATION = re.compile(rf"[+-]?(?:{_GO_TERM.pattern})++")
_ISO_DURATION = re.compile(
    r"(?a)[+-]?P(?=.)(?:0++Y)?(?:0++M)?(?:#W)?(?:#D)?(?:T(?=.)(?:#H)?(?:#M)?(?:#S)?)?".replace(
        "#", r"([0-9]++(?:[.,][0-9]++)?)"
    )
)
_ISO_SECONDS = [7 * _SECONDS["d"], *(_SECONDS[unit] for unit in "dhms")]


def _read_duration(text: str) -> str | None:
    """Reads a duration as seconds. Months and years have no fixed length, so must be 0.

    >>> [_read_duration(one) for one in ("1m30s", "PT1.5M", "P0Y0M0DT0H1M30S", "90", "-1ms", "P1M")]
    ['90', '90', '90', '90', '-0.001', None]
    """
    if _GO_DURATION.fullmatch(text):
        terms = [(number, _SECONDS[unit]) for number, unit in _GO_TERM.findall(text)]
    elif found := _ISO_DURATION.fullmatch(text):
        parts = zip(found.groups(), _ISO_SECONDS, strict=True)
        terms = [(number.replace(",", "."), unit) for number, unit in parts if number]
    else:
        return _read_number(text)
    return _sum_terms(terms, sign="-" if text.startswith("-") else "")


_FACTORS: Mapping[str, Decimal] = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num kMGTPE", start=-3)},
    **{f"{suffix}i": Decimal(1024**power) for power, suffix in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(rf"([+-]?{_DECIMAL})([KMGTPE]i|[numkMGTPE])")


def _read_quantity(text: str) -> str | None:
    """Reads a Kubernetes quantity as a number of plain units.

    >>> [_read_quantity(one) for one in ("250m", "1Ki", "1e3", "1E", "1K")]
    ['0.25', '1024', '1000', '1000000000000000000', None]
    """
    found = _QUANTITY.fullmatch(text)
    return _sum_terms([(found[1], _FACTORS[found[2]])]) if found else _read_number(text)


def _sum_terms(terms: Iterable[tuple[str, Decimal]], sign: str = "") -> str | None:
    products = (EXACT.multiply(Decimal(number), unit) for number, unit in terms)
    total = reduce(EXACT.add, products, Decimal(0))
    return _read_number(f"{sign}{total:f}")


def _read_number(text: str) -> str | None:
    text = text.removeprefix("+") if _NUMBER.fullmatch(text) else ""
    return plain_decimal(text) if text and exact_number(text) is not None else None


_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on", "enabled"), "true"),
    **dict.fromkeys(("false", "0", "no", "off", "disabled"), "false"),
}


def _read_boolean(text: str) -> str | None:
    return _BOOLEANS.get(text.lower())


_RANGE = re.compile(r"(?a)\s*+([0-9]{1,400}+)\s*+(?:-\s*+([0-9]{1,400}+)\s*+)?")


def _read_ranges(text: str) -> str | None:
    """Reads and merges ranges by their ends, so a wide range costs no more than a narrow one.

    >>> _read_ranges("5, 1, 2, 3"), _read_ranges("2-4000000000,1"), _read_ranges("3-1")
    ('1-3,5', '1-4000000000', None)
    """
    spans = []
    for found in map(_RANGE.fullmatch, text.split(",")):
        if not found or (first := int(found[1])) > (last := int(found[2] or first)):
            return None
        spans.append([first, last])
    merged: list[list[int]] = []
    for span in sorted(spans):
        if merged and span[0] <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], span[1])
        else:
            merged.append(span)
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in merged)


def _read_text(text: str) -> str:
    return " ".join(text.split())


def _cached(read: _Reader) -> _Reader:
    """Caches a slow reader, since the values of settings recur in every batch."""
    cached = lru_cache(_MAX_CACHED_VALUES)(read)
    return lambda text: cached(text) if len(text) <= _MAX_CACHED_LENGTH else read(text)


_TEXT_OR_NUMBER = ("string", "number")
VALUE_KINDS: Mapping[str, ValueKind] = {
    "ip": ValueKind(_read_ip, ("string",), "2001:db8::1 or 10.0.0.1/24"),
    "mac": ValueKind(_read_mac, ("string",), "aa:bb:cc:dd:ee:ff"),
    "duration": ValueKind(_cached(_read_duration), _TEXT_OR_NUMBER, "1m30s, PT90S or 90", "number"),
    "quantity": ValueKind(_cached(_read_quantity), _TEXT_OR_NUMBER, "250m or 1Gi", "number"),
    "boolean": ValueKind(_read_boolean, ("string", "number", "boolean"), "yes, off or 1"),
    "ranges": ValueKind(_cached(_read_ranges), _TEXT_OR_NUMBER, "1-3,5"),
    "text": ValueKind(_read_text, ("string",), "any string", "string"),
}
