"""Settles the rows that floating point and byte comparison cannot."""

import math
from decimal import Decimal
from typing import NamedTuple

from pipeline.base.canonical import EXACT, canonical_string, exact_number
from pipeline.rules.ruleset import Rule


class Settled(NamedTuple):
    agrees: bool | None
    """None when a number lies beyond the range of a double."""
    delta: float | None = None
    allowed: float | None = None


def settle(target: str, observed: str, is_numbers: bool, rule: Rule) -> Settled:
    if not is_numbers:
        fold = rule.fold_case
        return Settled(canonical_string(target, fold) == canonical_string(observed, fold))
    wanted, found = exact_number(target), exact_number(observed)
    if wanted is None or found is None:
        return Settled(None)
    if not (wanted.is_finite() and found.is_finite()):
        return Settled(target == observed)
    delta = EXACT.subtract(found, wanted)
    larger = max(wanted.copy_abs(), found.copy_abs())
    allowed = max(rule.floor, EXACT.multiply(rule.ratio, larger))
    return _in_doubles(delta, allowed)


def _in_doubles(delta: Decimal, allowed: Decimal) -> Settled:
    """Rounding must not make a failing row look as if it passed."""
    agrees = delta.copy_abs() <= allowed
    distance, limit = abs(float(delta)), float(allowed)
    if not agrees and distance <= limit:
        distance = math.nextafter(limit, math.inf)
    return Settled(agrees, -distance if delta < 0 else distance, limit)
