"""What a set of rules says of a path."""

import re
import unicodedata
from datetime import date

from tests.reference.values import (
    Number,
)

JSON_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
RUN_DATE = date(2026, 3, 1)


def matches(pattern, path, subtree=True):
    if pattern.startswith("^"):
        return bool(re.match(pattern.replace("$", r"\Z"), path))
    if pattern.startswith("**"):
        tails = [path[place:] for place, char in enumerate(path) if char == "/"]
        return any(matches(pattern[2:], tail, subtree) for tail in tails)
    wanted, found = pattern.split("/"), path.split("/")
    if subtree and wanted[-1] == "*":
        found = found[: len(wanted)]
    return len(wanted) == len(found) and all(
        want == "*" or want.replace("~2", "*") == key
        for want, key in zip(wanted, found, strict=True)
    )


def best_first(entries, path, subtree=True):
    def rank(numbered):
        if numbered[1]["field"].startswith("^"):
            return 0, True, numbered[0]
        segments = numbered[1]["field"].split("/")[1:]
        return sum(segment != "*" for segment in segments), segments[-1] != "*", numbered[0]

    matching = [one for one in enumerate(entries) if matches(one[1]["field"], path, subtree)]
    return [entry for _, entry in sorted(matching, key=rank, reverse=True)]


def is_listed(option, path, rules):
    return any(matches(pattern, path) for pattern in rules.get(option, []))


def above(path):
    return [path[:place] for place, char in enumerate(path) if char == "/" and place]


def is_secret(path, rules):
    first_use = re.sub(r"(?<=[^/])~#\d+", "", path)
    places = [path, *above(path), first_use, *above(first_use)]
    return any(is_listed("secret_fields", one, rules) for one in places)


def expected_paths(rules):
    fields = [entry["field"] for entry in rules.get("expect", [])]
    return {f: f.replace("~2", "*") for f in fields if f[0] == "/" and "*" not in f.split("/")}


def is_below_an_expectation(path, rules):
    fields = {entry["field"] for entry in rules.get("expect", [])} - set(expected_paths(rules))
    return any(matches(field, one) for field in fields for one in above(path))


def is_guarded(path, rules):
    return (
        best_first(rules.get("expect", []), path)
        or is_listed("critical_fields", path, rules)
        or is_listed("forbid_unexpected", path, rules)
        or is_secret(path, rules)
        or is_below_an_expectation(path, rules)
    )


def normal(text, path, rules):
    text = unicodedata.normalize("NFC", text)
    folds = rules.get("case_insensitive_strings") or is_listed(
        "case_insensitive_fields", path, rules
    )
    return unicodedata.normalize("NFC", text.casefold()) if folds else text


def as_number(value, path, rules):
    """The number that a value is or, under `numeric_strings`, holds; else None."""
    is_quoted = type(value) is str and re.fullmatch(JSON_NUMBER, value)
    if isinstance(value, Number) or (is_quoted and is_listed("numeric_strings", path, rules)):
        return Number(value)
    return None


def lay_over(below, above):
    lists = {k: below.get(k, []) + v for k, v in above.items() if isinstance(v, list)}
    return below | above | lists


def has_labels(when, labels):
    return all(labels.get(k) in (v if isinstance(v, list) else [v]) for k, v in when.items())


def waiver_for(path, doc_id, labels, rules):
    for waiver in reversed(rules.get("waivers", [])):
        if (
            waiver.get("from", "") <= str(RUN_DATE) <= waiver["until"]
            and doc_id in waiver.get("ids", [doc_id])
            and has_labels(waiver.get("when", {}), labels)
            and any(matches(pattern, path) for pattern in waiver.get("fields", ["/*"]))
        ):
            return waiver["reason"]
    return None
