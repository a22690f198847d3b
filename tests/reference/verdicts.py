"""The status of one path: against its target, or under an expectation."""

import re
from decimal import Decimal
from fractions import Fraction

from tests.reference.meanings import Exact
from tests.reference.rules import (
    RUN_DATE,
    as_number,
    best_first,
    kind_at,
    listings,
    normal,
    rank,
    respelled,
    rewritten,
)
from tests.reference.values import (
    ABSENT,
    SPECIAL,
    Number,
    instant,
    text_of,
    type_of,
)


def judge(target, observed, path, entries, rules):
    """Whether two leaves of one type agree, their delta, what is allowed, and by which rule."""
    if isinstance(target, Number):
        entry = next((e for e in entries if "tolerance_abs" in e or "tolerance_ratio" in e), {})
        if target in SPECIAL or observed in SPECIAL:
            return target == observed, None, None, entry.get("field")
        a, b = Fraction(target), Fraction(observed)
        ratio = Fraction(entry.get("tolerance_ratio", rules.get("default_tolerance_ratio", 0)))
        allowed = max(ratio * max(abs(a), abs(b)), Fraction(entry.get("min_abs", 0)))
        allowed = Fraction(entry.get("tolerance_abs", allowed))
        return abs(b - a) <= allowed, b - a, allowed, entry.get("field")
    if isinstance(target, str):
        entry = next((e for e in entries if "tolerance_seconds" in e), None)
        if entry and instant(target) is not None and instant(observed) is not None:
            delta, allowed = (
                instant(observed) - instant(target),
                Fraction(entry["tolerance_seconds"]),
            )
            return abs(delta) <= allowed, delta, allowed, entry["field"]
        return normal(target, path, rules) == normal(observed, path, rules), None, None, None
    return target == observed, None, None, None


def compared(target, observed, path, rules):
    """The status of a path, with its delta, allowance and rule; None if it gets no row."""
    sides = [one for one in (target, observed) if one is not ABSENT]
    entries = best_first(rules.get("tolerances", []), path)
    is_leaf = [text_of(one) is not None for one in sides]
    if len({type_of(one) for one in sides}) < 2 and not (sides and all(is_leaf)):
        return None
    is_alike = (
        type(target) is type(observed) is str
        and len({rewritten(one, path, rules) for one in sides}) == 1
    )
    if len(sides) == 2 and (not is_alike or kind_at(path, rules) in ("duration", "quantity")):
        target, observed = sides = respelled(sides, path, rules)
    else:
        sides = [rewritten(one, path, rules) for one in sides]
        target, observed = sides if len(sides) == 2 else (target, observed)
    if isinstance(target, Exact):
        return "in_tolerance" if target == observed else "out_of_tolerance", None, None, None
    are_empty = all(one in (None, "", [], {}) for one in sides)
    may_be_empty, closed = (
        max(map(rank, listings(option, path, rules)), default=(-1,))
        for option in ("empty_equals_absent", "forbid_unexpected")
    )
    if are_empty and may_be_empty > (closed if target is ABSENT else (-1,)):
        return "in_tolerance", None, None, None
    if len(sides) == 1:
        status = "missing_in_observed" if observed is ABSENT else "unexpected_in_observed"
        return status, None, None, None
    numbers = [as_number(one, path, rules) for one in sides]
    if None in numbers and type_of(target) != type_of(observed):
        return "type_mismatch", None, None, None
    agree, *figures = judge(*(sides if None in numbers else numbers), path, entries, rules)
    return "in_tolerance" if agree else "out_of_tolerance", *figures


def version_order(text):
    parts = re.fullmatch(r"v?(\d+(?:\.\d+)*)(?:-([\w.-]+))?(?:\+([\w.-]+))?", text, re.ASCII)
    suffixes = [one for one in parts.groups()[1:] if one] if parts else []
    runs = (
        re.findall(r"\d+(?:\.\d+)*", parts[2]) if parts and re.match(r"\d", parts[2] or "") else []
    )
    is_malformed = any("_" in one for one in suffixes[bool(runs) :])
    is_malformed |= any("" in one.split(".") for one in suffixes)
    if not parts or is_malformed or (suffixes and "." not in parts[1]):
        return None
    numbers = [int(number) for number in parts[1].split(".")]
    early = [
        (0, int(one), "") if one.isdigit() else (1, 0, one) for one in (parts[2] or "").split(".")
    ]
    by_runs = [[int(number) for number in run.split(".")] for run in runs]
    return numbers + [0] * (20 - len(numbers)), parts[2] is None, not runs, by_runs or early


def time_of(text):
    if offset := re.fullmatch(r"([+-]\d+)([dh])", text):
        return time_of(str(RUN_DATE)) + int(offset[1]) * {"d": 86400, "h": 3600}[offset[2]]
    return instant(text) if len(text) != 10 else instant(f"{text}T00:00:00Z")


def within_bounds(entry, target, observed, path, rules):
    reading = (
        rules if kind_at(path, rules) in ("duration", "quantity") else rules | {"compare_as": []}
    )
    wanted, found = (
        as_number(*respelled([one], path, reading), path, rules) for one in (target, observed)
    )
    bounds = {name: entry[name] for name in ("min", "max") if name in entry}
    if wanted in (None, "NaN"):
        bounds = {name: bound for name, bound in bounds.items() if bound != "target"}
    if not bounds:
        return None
    if found is None or found == "NaN":
        return ("out_of_tolerance" if found else "type_mismatch"), None
    for name, bound in bounds.items():
        bound = wanted if bound == "target" else bound
        if Decimal(found) < Decimal(bound) if name == "min" else Decimal(found) > Decimal(bound):
            is_finite = found not in SPECIAL and bound not in SPECIAL
            return "out_of_tolerance", Fraction(found) - Fraction(bound) if is_finite else None
    return "in_tolerance", None


def is_equal(one, other, path, rules):
    one, other = respelled([one, other], path, rules)
    numbers = [as_number(value, path, rules) for value in (one, other)]
    if None not in numbers:
        return "NaN" not in numbers and Decimal(numbers[0]) == Decimal(numbers[1])
    if type(one) is type(other) is str:
        return normal(one, path, rules) == normal(other, path, rules)
    return type(one) is type(other) and one == other


def meet(entry, target, observed, path, rules):
    """The status and delta under an expectation; None if the target cannot give it its bound."""
    if "present" in entry:
        if observed is ABSENT:
            return "missing_in_observed" if entry["present"] else "in_tolerance", None
        return "in_tolerance" if entry["present"] else "unexpected_in_observed", None
    if "min" in entry or "max" in entry:
        found = within_bounds(entry, target, observed, path, rules)
        return ("missing_in_observed", None) if found and observed is ABSENT else found
    oldest = target if entry.get("min_version") == "target" else entry.get("min_version")
    if "min_version" in entry and not (type(oldest) is str and version_order(oldest)):
        return None
    if observed is ABSENT:
        return "missing_in_observed", None
    if "one_of" in entry:
        holds = any(is_equal(one, observed, path, rules) for one in entry["one_of"])
    elif type(observed) is not str:
        return "type_mismatch", None
    elif "matches" in entry:
        holds = re.fullmatch(entry["matches"], observed)
    elif "min_version" in entry:
        holds = version_order(observed) and version_order(observed) >= version_order(oldest)
    else:
        time = None if observed[:1] in "+-" else time_of(observed)
        first, last = (
            time_of(entry[name]) if name in entry else time for name in ("after", "before")
        )
        holds = time is not None and first <= time <= last
    return "in_tolerance" if holds else "out_of_tolerance", None
