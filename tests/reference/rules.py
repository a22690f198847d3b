"""What a set of rules says of a path."""

import re
import unicodedata
from datetime import date
from itertools import product

from tests.reference.meanings import meaning
from tests.reference.values import (
    Number,
)

JSON_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
RUN_DATE = date(2026, 3, 1)


class Path(str):
    """It knows which of its segments are names, and which of those are folded, counted from 1."""

    names = folded = others = frozenset()
    """`others` has the depth and the text of each other spelling of a name."""

    def marked(self, text, names=(), folded=(), others=()):
        path = Path(text)
        path.others = self.others.union(others)
        path.names, path.folded = self.names.union(names), self.folded.union(folded)
        return path

    def child(self, segment, is_name=False, is_folded=False, others=()):
        depth = [self.count("/") + 1]
        marks = depth * is_name, depth * (is_name and is_folded), product(depth, others)
        return self.marked(f"{self}/{segment}", *marks)

    def spellings(self):
        each = (
            [
                key,
                *(one + "".join(key.partition("~#")[1:]) for at, one in self.others if at == depth),
            ]
            for depth, key in self.segments()
        )
        for keys in product(*each):
            path = self.marked("".join(f"/{key}" for key in keys))
            path.others = frozenset()
            yield path

    def segments(self):
        return list(enumerate(self.split("/")))[1:]

    def is_at(self, depth, key, wanted):
        wanted = wanted.replace("~2", "*")
        return fold(wanted) == fold(key) if depth in self.folded else wanted == key


def fold(text):
    return unicodedata.normalize("NFC", unicodedata.normalize("NFC", text).casefold())


def as_path(path):
    return path if isinstance(path, Path) else Path(path)


def first_use(path):
    return as_path(path).marked(re.sub(r"(?<=[^/])~#\d+", "", path))


def matches(pattern, path, subtree=True):
    path = as_path(path)
    if path.others:
        return any(matches(pattern, one, subtree) for one in path.spellings())
    if pattern.startswith("^"):
        return bool(re.match(pattern.replace("$", r"\Z"), path, re.I if path.folded else 0))
    wanted, segments = pattern.split("/")[1:], path.segments()
    for start in range(len(segments) if pattern.startswith("**") else 1):
        found = segments[start:][: len(wanted) if subtree and wanted[-1] == "*" else None]
        if len(wanted) == len(found) and all(
            want == "*" or path.is_at(*step, want) for want, step in zip(wanted, found, strict=True)
        ):
            return True
    return False


def rank(pattern):
    segments = pattern.split("/")[1:]
    literal = sum(segment != "*" for segment in segments)
    return (0, True) if pattern.startswith("^") else (literal, segments[-1] != "*")


def best_first(entries, path, subtree=True):
    matching = [one for one in entries if matches(one["field"], path, subtree)]
    return sorted(matching, key=lambda entry: rank(entry["field"]))[::-1]


def expectations(path, rules):
    entries = rules.get("expect", [])
    uses = path, first_use(path)
    matching = [one for one in entries if any(matches(one["field"], use) for use in uses)]
    return sorted(matching, key=lambda entry: rank(entry["field"]))[::-1]


def listings(option, path, rules):
    uses = [path, first_use(path)] if option in ("critical_fields", "forbid_unexpected") else [path]
    if option in ("critical_fields", "minor_fields", "forbid_unexpected", "allowed"):
        uses += [container for use in uses for container in above(use)]
    return [one for one in rules.get(option, []) if any(matches(one, use) for use in uses)]


def is_ignored(path, rules):
    watching = [
        *(entry["field"] for entry in expectations(path, rules)),
        *expectations_above(path, rules),
        *listings("critical_fields", path, rules),
    ]
    return any(
        rank(ignore)[1] or all(rank(other)[0] <= rank(ignore)[0] for other in watching)
        for ignore in listings("ignore_fields", path, rules)
    )


def is_listed(option, path, rules):
    return bool(listings(option, path, rules))


def above(path):
    ends = (place for place, char in enumerate(path) if char == "/" and place)
    return [as_path(path).marked(path[:end]) for end in ends]


def expected_paths(rules):
    fields = [entry["field"] for entry in rules.get("expect", [])]
    return {f: f.replace("~2", "*") for f in fields if f[0] == "/" and "*" not in f.split("/")}


def requires_a_member(entry):
    field = entry["field"]
    has_a_wildcard = field not in expected_paths({"expect": [entry]})
    return entry.get("present") and has_a_wildcard and field[0] != "^" and not field.endswith("/*")


def required_members(rules):
    """The fields of the entries in force that say `present: true` of a key under a wildcard."""
    last = {entry["field"]: entry for entry in rules.get("expect", [])}
    return [field for field, entry in last.items() if requires_a_member(entry)]


def keys_required_in(path, value, rules):
    parts = (field.rpartition("/") for field in required_members(rules))
    return [
        key.replace("~2", "*")
        for parent, _, key in (parts if isinstance(value, dict | list) else ())
        if parent == "**" or any(matches(parent, use, False) for use in (path, first_use(path)))
    ]


def expectations_above(path, rules):
    fields = {entry["field"] for entry in rules.get("expect", [])}
    fields -= {*expected_paths(rules), *required_members(rules)}
    containers = [*above(path), *above(first_use(path))]
    return [field for field in fields if any(matches(field, one) for one in containers)]


def folds(path, rules):
    return bool(rules.get("case_insensitive_strings")) or is_listed(
        "case_insensitive_fields", path, rules
    )


def normal(text, path, rules):
    return fold(text) if folds(path, rules) else unicodedata.normalize("NFC", text)


def as_number(value, path, rules):
    """The number that a value is or, under `numeric_strings`, holds; else None."""
    is_quoted = type(value) is str and re.fullmatch(JSON_NUMBER, value)
    if isinstance(value, Number) or (is_quoted and is_listed("numeric_strings", path, rules)):
        return Number(value)
    return None


def substituted(entry, text):
    to = re.sub(r"\$(\d)", r"\\g<\1>", entry["to"])
    return re.sub(entry["match"].replace("$", r"\Z"), to, text, count=1)


def value_rewrites(rules):
    return [entry for entry in rules.get("rewrites", []) if not entry.get("keys")]


def rewritten(value, path, rules):
    for entry in value_rewrites(rules) if type(value) is str else ():
        if matches(entry["field"], path):
            value = substituted(entry, value)
    return value


def new_key(key, path, rules):
    """`path` is the object's. An entry is for it if it covers a member, whatever that is called."""
    member = as_path(path).child("~")
    for entry in (one for one in rules.get("rewrites", []) if one.get("keys")):
        if any(matches(entry["field"], one) for one in [member, *above(member)]):
            key = substituted(entry, key)
    return key


def with_rewritten_keys(patterns, policies):
    """Secret patterns, and what any of the rewrites of keys could make of them."""
    entries = [one for policy in policies for one in policy.get("rewrites", []) if one.get("keys")]
    found = dict.fromkeys(patterns)
    for entry in entries:
        for start, *steps in [one.split("/") for one in found if one[0] != "^"]:
            each = ({step, rewritten_step(entry, step)} for step in steps)
            found |= dict.fromkeys("/".join(parts) for parts in product([start], *each))
    return list(found)


def rewritten_step(entry, step):
    key = step.replace("~2", "*").replace("~1", "/").replace("~0", "~")
    if step == "*" or (new := substituted(entry, key)) == key:
        return step
    return new.replace("~", "~0").replace("/", "~1").replace("*", "~2")


def kind_at(path, rules):
    return next((one["as"] for one in best_first(rules.get("compare_as", []), path)), None)


def respelled(values, path, rules):
    """Returns the meanings of some values if all can be read, and else the values rewritten."""
    values = [rewritten(value, path, rules) for value in values]
    meanings = [meaning(kind, one) if (kind := kind_at(path, rules)) else None for one in values]
    return values if None in meanings else meanings


def as_read(options):
    """One file's or override's entries of one field are one. `allowed` has the listed extras."""
    entries = options.get("expect", [])
    joined = [
        {k: v for other in entries if other["field"] == entry["field"] for k, v in other.items()}
        for entry in entries
    ]
    options = options | ({"expect": joined} if joined else {})
    if isinstance(listed := options.get("allow_unexpected"), list):
        del options["allow_unexpected"]
        options["allowed"] = [one for one in listed if one != "members"]
        options |= {"allow_unexpected": "members"} if "members" in listed else {}
    return options


def lay_over(below, above):
    below = below | ({"allowed": []} if "allow_unexpected" in above else {})
    lists = {k: below.get(k, []) + v for k, v in above.items() if isinstance(v, list)}
    return below | above | lists


def has_labels(when, labels):
    return all(labels.get(k) in (v if isinstance(v, list) else [v]) for k, v in when.items())


def with_places(rules, prefix):
    waivers = enumerate(rules.get("waivers", []))
    return rules | {"waivers": [one | {"place": f"{prefix}waivers[{n}]"} for n, one in waivers]}


def waiver_for(path, doc_id, labels, rules, is_pinned_to):
    """Returns the reason and the place of the last waiver that matches."""
    for waiver in reversed(rules.get("waivers", [])):
        if waiver.keys() & {"observed", "absent"}:
            covers = is_pinned_to(waiver)
        else:
            covers = any(matches(pattern, path) for pattern in waiver.get("fields", ["/*"]))
        if (
            covers
            and waiver.get("from", "") <= str(RUN_DATE) <= waiver.get("until", "9999")
            and doc_id in waiver.get("ids", [doc_id])
            and has_labels(waiver.get("when", {}), labels)
        ):
            return waiver["reason"], waiver["place"]
    return None, None
