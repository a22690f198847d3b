"""One spelling for values that the contract calls equal."""

import decimal
import math
import unicodedata
from decimal import Decimal

from pipeline.base.vocabulary import MAX_PATH_BYTES

EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
"""Arithmetic that never rounds."""


def canonical_string(text: str, fold_case: bool) -> str:
    composed = unicodedata.normalize("NFC", text)
    return unicodedata.normalize("NFC", composed.casefold()) if fold_case else composed


def exact_number(text: str) -> Decimal | None:
    """A JSON number as it was written, or None if it lies beyond the range of a double."""
    rounded = float(text)
    if rounded == 0:
        return Decimal(0) if _is_zero(text) else None
    if math.isinf(rounded) and not text.endswith("Infinity"):
        return None
    return Decimal(text)


def plain_decimal(text: str) -> str:
    """With no exponent and no trailing zeros. Cut short where no path could hold it anyway."""
    if _is_zero(text):
        return "0"
    try:
        number = Decimal(text)
    except decimal.InvalidOperation:
        number = None
    if number is None or abs(number.adjusted()) > MAX_PATH_BYTES:
        return "9" * MAX_PATH_BYTES
    return f"{EXACT.normalize(number):f}"


def element_name(text: str, type_: str, fold_case: bool) -> str:
    """Returns the name that a scalar gives an array's element."""
    if type_ == "string":
        return canonical_string(text, fold_case)
    return plain_decimal(text) if type_ == "number" else text


def _is_zero(text: str) -> bool:
    return not text.lower().partition("e")[0].strip("-0.")
