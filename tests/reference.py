"""A slow comparer that is plainly right: whole trees, exact fractions, no shortcuts."""

import json
import re
import unicodedata
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

SPECIAL = ("NaN", "Infinity", "-Infinity")
TIMESTAMP = r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d)(\.\d{1,9})?\d*([Zz]|[+-]\d\d:\d\d)"


class Number(str):
    """A number as it was written."""


def parse(text):
    return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=Number)


def type_of(value):
    names = {Number: "number", str: "string", bool: "boolean", dict: "object", list: "array"}
    return names.get(type(value), "null")


def text_of(value):
    if isinstance(value, dict | list):
        return None if value else json.dumps(value)
    return str(value) if isinstance(value, str) else json.dumps(value)


def matches(pattern, path, subtree=True):
    wanted, found = pattern.split("/"), path.split("/")
    if subtree and wanted[-1] == "*":
        found = found[: len(wanted)]
    return len(wanted) == len(found) and all(
        want == "*" or want.replace("~2", "*") == key
        for want, key in zip(wanted, found, strict=True)
    )


def best_first(entries, path, subtree=True):
    def rank(numbered):
        segments = numbered[1]["field"].split("/")[1:]
        return sum(segment != "*" for segment in segments), segments[-1] != "*", numbered[0]

    matching = [one for one in enumerate(entries) if matches(one[1]["field"], path, subtree)]
    return [entry for _, entry in sorted(matching, key=rank, reverse=True)]


def normal(text, rules):
    text = unicodedata.normalize("NFC", text)
    folded = unicodedata.normalize("NFC", text.casefold())
    return folded if rules.get("case_insensitive_strings") else text


def escape(key):
    return key.replace("~", "~0").replace("/", "~1")


def name_of(value, rules):
    if isinstance(value, dict | list):
        return None
    if isinstance(value, Number) and value not in SPECIAL:
        plain = f"{Decimal(value):f}" if Decimal(value) else "0"
        return plain.rstrip("0").rstrip(".") if "." in plain else plain
    return escape(normal(value, rules)) if type(value) is str else text_of(value)


def element_names(array, path, rules):
    naming = next(iter(best_first(rules.get("arrays", []), path, subtree=False)), None)
    if naming is None:
        yield from map(str, range(len(array)))
        return
    if "key" in naming:
        array = [one.get(naming["key"], {}) if isinstance(one, dict) else {} for one in array]
    names, uses = [name_of(element, rules) for element in array], Counter()
    for name in names:
        uses[name] += 1
        number = uses[name] + (max(names.count(None) - 1, 0) if name == "" else 0)
        yield name if name is not None and uses[name] == 1 else f"{name or ''}~#{number}"


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(one) for key, one in value.items() if one is not None}
    return [without_nulls(one) for one in value] if isinstance(value, list) else value


def walk(value, path, rules):
    if path:
        yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, f"{path}/{escape(key)}", rules)
    elif isinstance(value, list):
        for name, child in zip(element_names(value, path, rules), value, strict=True):
            yield from walk(child, f"{path}/{name}", rules)


def instant(text):
    if not (parts := re.fullmatch(TIMESTAMP, text, re.ASCII)):
        return None
    try:
        moment = datetime.fromisoformat((parts[1] + parts[3]).upper())
    except ValueError:
        return None
    seconds = (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(seconds=1)
    return seconds + Fraction("0" + (parts[2] or ""))


def judge(target, observed, entries, rules):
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
        return normal(target, rules) == normal(observed, rules), None, None, None
    return target == observed, None, None, None


def lay_over(below, above):
    lists = {k: below.get(k, []) + v for k, v in above.items() if isinstance(v, list)}
    return below | above | lists


def is_in_an_extra_element(path, target, observed):
    while path and path not in target:
        path = path.rpartition("/")[0]
    return isinstance(target.get(path), list) and isinstance(observed.get(path), list)


def compare(record, rules=None, labels=None):
    """The rows of one parsed record, by path."""
    rules = rules or {}
    for override in rules.get("overrides", []):
        when = {k: v if isinstance(v, list) else [v] for k, v in override["when"].items()}
        if all((labels or {}).get(name) in values for name, values in when.items()):
            rules = lay_over(rules, override)
    rules = lay_over(rules, record)
    clean = without_nulls if rules.get("null_is_absent") else lambda value: value
    target, observed = (
        dict(walk(clean(record[side]), "", rules)) for side in ("target", "observed")
    )
    rows = {}
    for path in target | observed:
        if any(matches(pattern, path) for pattern in rules.get("ignore_fields", [])):
            continue
        types = [type_of(side[path]) if path in side else None for side in (target, observed)]
        texts = [text_of(side[path]) if path in side else None for side in (target, observed)]
        entries = best_first(rules.get("tolerances", []), path)
        delta = allowed = rule = None
        if all(types) and types[0] != types[1]:
            status = "type_mismatch"
        elif None not in texts:
            agree, delta, allowed, rule = judge(target[path], observed[path], entries, rules)
            status = "in_tolerance" if agree else "out_of_tolerance"
        elif not all(types) and texts != [None, None]:
            status = "missing_in_observed" if types[0] else "unexpected_in_observed"
        else:
            continue
        excused = status == "unexpected_in_observed" and rules.get("allow_unexpected")
        if excused == "members":
            excused = not is_in_an_extra_element(path, target, observed)
        rows[path] = {
            "status": status,
            "deviates": status != "in_tolerance" and not excused,
            "target_type": types[0],
            "observed_type": types[1],
            "target_value": texts[0],
            "observed_value": texts[1],
            "delta": delta,
            "allowed": allowed,
            "unit": entries[0].get("unit") if entries else None,
            "rule": rule,
        }
    return rows


def assert_agrees(leaves, expected):
    """`leaves` are the engine's rows, and `expected` has the reference's for each id."""
    found = {(row["doc_id"], row["path"]): row for row in leaves}
    wanted = {
        (doc_id, path): row for doc_id, rows in expected.items() for path, row in rows.items()
    }
    assert len(found) == len(leaves)
    assert found.keys() == wanted.keys()
    for place, row in wanted.items():
        for column, value in row.items():
            got = found[place][column]
            if isinstance(value, Fraction):
                # A failing delta at the greatest double is moved up, to infinity.
                is_too_large = abs(value) >= Fraction("1.7976931348623157e308")
                assert is_too_large or abs(Fraction(got) - value) <= abs(value) / 10**5 + Fraction(
                    1e-320
                ), (place, column)
            else:
                assert got == value, (place, column)
        if row["delta"] is not None:
            passes = abs(found[place]["delta"]) <= found[place]["allowed"]
            assert passes == (row["status"] == "in_tolerance"), place
